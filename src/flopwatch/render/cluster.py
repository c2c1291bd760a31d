"""A GPU's node and its links, in words."""

from __future__ import annotations

from flopwatch.hardware.cluster import GIVEN, Cluster, usual_node
from flopwatch.render import units
from flopwatch.render.document import Fact
from flopwatch.report.records import Hardware


def node_facts(device: Hardware) -> list[Fact]:
    """What a plan assumes for this device."""
    cluster = usual_node(device)
    return [Fact("Usual node", units.plural(cluster.gpus_per_node, "GPU")), *link_facts(cluster)] if cluster else []


def link_facts(cluster: Cluster) -> list[Fact]:
    """Only the links that this cluster uses."""
    facts = []
    if min(cluster.gpus, cluster.gpus_per_node) > 1:
        rate = f"{units.byte_rate(cluster.link)} for each GPU, one way"
        shared = f", over {cluster.peers} links to single peers" if cluster.peers else ""
        origin = "as given" if cluster.link_name == GIVEN else f"{cluster.link_name} (source: {cluster.source})"
        facts.append(Fact("In a node", f"{rate}{shared}: {origin}"))
    if cluster.nodes > 1:
        rate = f"{units.byte_rate(cluster.network)} for each GPU, one way"
        usual = f"{cluster.network_name}. That is only the usual network: give a plan yours with --network"
        facts.append(Fact("Between nodes", f"{rate}: {'as given' if cluster.network_name == GIVEN else usual}"))
    return facts


def cluster_facts(cluster: Cluster) -> list[Fact]:
    nodes = f", in {cluster.nodes:,} nodes of {cluster.gpus_per_node:,}" if cluster.nodes > 1 else ""
    return [Fact("Cluster", f"{cluster}{nodes}"), *link_facts(cluster)]
