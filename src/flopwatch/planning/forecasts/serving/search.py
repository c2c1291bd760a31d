"""Goes through the layouts that can serve a model on a cluster, and finds those that fit. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from flopwatch.errors import InputError
from flopwatch.hardware.cluster import Cluster
from flopwatch.planning.forecasts.layout import flags_of, tensor_fault, undivided
from flopwatch.planning.forecasts.serving.forecast import Service, ServingForecast
from flopwatch.planning.forecasts.serving.layout import Engine, ServingLayout, fault_of
from flopwatch.planning.forecasts.sizes import divisors, fewest_gpus
from flopwatch.planning.forecasts.times import Times

if TYPE_CHECKING:
    from flopwatch.planning.forecasts.serving.steps import Steps


def check_flags(fixed: Mapping[str, int], gpus: int) -> None:
    """Refuses what no model could run."""
    for name, size in fixed.items():
        if fault := undivided(size, f"--{name}", gpus, "the {} GPUs"):
            raise InputError(fault)
    used = ServingLayout(**fixed).gpus
    if gpus % used or (len(fixed) == len(vars(ServingLayout())) and used != gpus):
        relation = "does not divide" if gpus % used else "is not"
        raise InputError(f"{' '.join(flags_of(fixed))} takes {used:,} GPUs, which {relation} the {gpus:,} GPUs.")


class ServingSearch:
    """`fixed` has the fields of a layout that the user chose. `batch` is theirs too, or None."""

    def __init__(self, steps: Steps, engine: Engine, fixed: Mapping[str, int], batch: int | None) -> None:
        self._steps, self._engine, self._fixed, self._batch = steps, engine, fixed, batch

    def forecasts(self, cluster: Cluster) -> tuple[list[ServingForecast], ServingForecast | None]:
        """Those that fit, with the most tokens a second first. If none does, also the one that needs least memory."""
        services = self._services(cluster)
        if not services:
            faults = (fault_of(each, self._steps.decode) for each in self._layouts(cluster))
            flags = flags_of(self._fixed)
            nearest = max(faults, key=lambda fault: sum(f"{flag} " in fault for flag in flags), default="")
            raise InputError(nearest or f"No layout of {' '.join(flags)} uses all {cluster.gpus:,} GPUs.")
        if found := [self._best(each) for each in services if self._has_room(each)]:
            return sorted(found, key=lambda each: -each.tokens_per_second), None
        return [], min((each.forecast(self._batch or 1) for each in services), key=lambda each: each.peak_bytes)

    def smallest_cluster(self, cluster: Cluster) -> int | None:
        """The fewest GPUs, more than the cluster has, on which some layout fits. None if more would not help."""
        fixed = {name: size for name, size in self._fixed.items() if name != "replicas"}
        search = ServingSearch(self._steps, self._engine, fixed, self._batch)

        def has_room(gpus: int) -> bool:
            return any(map(self._has_room, search._services(replace(cluster, gpus=gpus))))

        return fewest_gpus(cluster.gpus, cluster.gpus_per_node, has_room)

    def _has_room(self, service: Service) -> bool:
        return service.fits(self._batch or 1)

    def _best(self, service: Service) -> ServingForecast:
        most = service.most_requests
        least = service.layout.replicas * service.layout.groups
        doubled = (least << step for step in range((most // least).bit_length()))
        listed = [service.forecast(each) for each in sorted({*doubled, most, self._batch or most})]
        best = max(listed, key=lambda each: (each.batch == self._batch, each.tokens_per_second))
        return replace(best, by_batch=tuple(listed))

    def _services(self, cluster: Cluster) -> list[Service]:
        """A pipeline makes no token faster. So it is tried only where a node is too small, at the widest tp."""
        times = Times(cluster)
        layouts = [each for each in self._layouts(cluster) if not fault_of(each, self._steps.decode)]
        services = [Service(self._steps, self._engine, times, each) for each in layouts]
        if "pp" in self._fixed:
            return services
        flat = [each for each in services if each.layout.pp == 1]
        if any(each.layout.width <= cluster.gpus_per_node and self._has_room(each) for each in flat):
            return flat
        widest = max((each.tp for each in layouts), default=1)
        return flat + [each for each in services if each.layout.pp > 1 and each.layout.tp == widest]

    def _layouts(self, cluster: Cluster) -> Iterator[ServingLayout]:
        work, sizes = self._steps.decode, divisors(cluster.gpus)
        choices = {
            "tp": [each for each in sizes if cluster.stays_in_a_node(each) and not tensor_fault(work, each, True)],
            "ep": [each for each in sizes if (work.experts or 1) % each == 0],
            "pp": [each for each in sizes if each <= len(work.blocks)],
        }
        for tp, ep, pp in product(*([self._fixed[name]] if name in self._fixed else choices[name] for name in choices)):
            replicas, rest = divmod(cluster.gpus, pp * max(tp, ep))
            is_between = 1 < ep < tp and "ep" not in self._fixed
            if not rest and not is_between and replicas == self._fixed.get("replicas", replicas):
                yield ServingLayout(replicas=replicas, tp=tp, pp=pp, ep=ep)
