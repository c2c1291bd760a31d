"""The forecast of one layout for serving, by batch: its times, and its worst rank's memory. Needs no torch."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property

from flopwatch.hardware.room import Room, room_on
from flopwatch.planning.forecasts.checked import Errors, cluster_warnings, errors_for
from flopwatch.planning.forecasts.layout import stages_of
from flopwatch.planning.forecasts.serving.costs import Server, StepCost
from flopwatch.planning.forecasts.serving.layout import ServingLayout
from flopwatch.report.records import Verdict

CHUNK_TOKENS = 8192
"""Under continuous batching, an engine reads prompts in pieces of so many tokens."""

MOST_REQUESTS = 2**24

TOKEN_PARTS = ("matmuls", "attention", "other", "communication", "launches", "prefills")


@dataclass(frozen=True, kw_only=True)
class ServingForecast:
    """One layout at one batch. Times are in seconds, and memory is that of the rank that needs most."""

    layout: ServingLayout
    batch: int
    """The requests that the whole cluster works on at once."""
    first_token_seconds: float
    """With no time in a queue."""
    token_parts: dict[str, float]
    """Of the time from one token of a request to its next."""
    tokens_per_second: float
    """Generated ones, by the whole cluster."""
    memory: dict[str, int]
    """By part, when every request has reached its end."""
    most_requests: int
    """The largest batch that fits."""
    verdict: Verdict
    fits_up_to: int = field(repr=False)
    """The most memory that is sure to fit."""
    prefill_macs: int = field(repr=False)
    """On one rank of each stage, for one prompt, with attention in full as `count` has it."""
    decode_macs: int = field(repr=False)
    """Likewise for one step of the batch, at its mean length."""
    errors: Errors
    """How far such forecasts were from published runs."""
    warnings: tuple[str, ...]
    """Where this run is outside what was checked."""
    by_batch: tuple[ServingForecast, ...] = field(default=(), repr=False)
    """The same layout at other batches that fit, the smallest first."""
    cost_per_million_tokens: float | None = None

    @property
    def token_seconds(self) -> float:
        return sum(self.token_parts.values())

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"


class Service(Server):
    """Forecasts a layout at any batch."""

    def forecast(self, batch: int) -> ServingForecast:
        layout, steps = self.layout, self.steps
        requests = self._requests(batch)
        # Each stage works on its own part of the requests, while the other parts are in the other stages.
        together = math.ceil(requests / layout.pp)
        decode, prefill = self.cost(self.decode, together), self._one_prompt
        parts = dict(zip(TOKEN_PARTS, decode[:4], strict=False))
        parts["launches"] = decode.seconds - decode.device
        if self.engine.continuous_batching:

            def with_prompts(count: float) -> float:
                """A step that also reads prompts reads the weights once for both."""
                own = prefill if count == 1 else self.cost(self.prefill, count)
                riding = decode.attention + own.device * together / (count * steps.seq)
                return max(own.host, own.device + min(decode.device, riding) * (together - 1) / together)

            arriving = (together - 1) / steps.output_tokens
            first = with_prompts(1 + arriving)
            stall = (with_prompts(max(arriving, 1)) - decode.seconds) * min(arriving, 1)
            parts["prefills"] = max(stall, 0.0)
        else:
            first = self.cost(self.prefill, together).seconds
        whole = first + (steps.output_tokens - 1) * sum(parts.values())
        memory = self.memory(requests)
        return ServingForecast(
            layout=layout,
            batch=batch,
            first_token_seconds=first,
            token_parts={part: seconds for part, seconds in parts.items() if seconds},
            tokens_per_second=batch * steps.output_tokens / whole,
            memory=memory,
            most_requests=self.most_requests,
            verdict=self._room.verdict(sum(memory.values()) + self._buffers),
            fits_up_to=self._room.fits_up_to - self._buffers,
            prefill_macs=round(prefill.macs),
            decode_macs=round(decode.macs),
            errors=errors_for("serving"),
            warnings=self._warnings(),
        )

    @cached_property
    def most_requests(self) -> int:
        groups = self.layout.replicas * self.layout.groups
        return groups * bisect_left(range(1, MOST_REQUESTS), True, key=lambda each: not self.fits(groups * each))

    def fits(self, batch: int) -> bool:
        return sum(self.memory(self._requests(batch)).values()) + self._buffers <= self._room.fits_up_to

    def memory(self, requests: int) -> dict[str, int]:
        together, (of_prompt, of_token) = math.ceil(requests / self.layout.pp), self._activations
        prompts = min(together, CHUNK_TOKENS / self.steps.seq) if self.engine.continuous_batching else together
        weights, cache = max(self._stages, key=lambda stage: stage[0] + requests * stage[1])
        activations = max(prompts * of_prompt, together * of_token)
        return {"weights": round(weights), "kv_cache": round(requests * cache), "activations": round(activations)}

    def _requests(self, batch: int) -> int:
        """Of the group that has most."""
        return math.ceil(batch / (self.layout.replicas * self.layout.groups))

    @cached_property
    def _one_prompt(self) -> StepCost:
        return self.cost(self.prefill, 1)

    @cached_property
    def _activations(self) -> tuple[float, float]:
        return self.activation_bytes(self.prefill), self.activation_bytes(self.decode)

    @cached_property
    def _stages(self) -> set[tuple[float, float]]:
        """The bytes of each one's weights, and of its cache for one request. A tied weight counts once."""
        work, pp, found = self.decode, self.layout.pp, set()
        weights = {unit: sum(map(self.weight_bytes, unit.weights)) for unit in work.units}
        caches = {unit: sum(map(self.cache_bytes, self.steps.caches.held[unit.path])) for unit in work.units}
        for index, blocks in enumerate(stages_of(work, pp, 1)):
            ends = {*work.first.weights * (index == 0), *work.last.weights * (index == pp - 1)}
            held = sum(map(self.weight_bytes, ends)) + sum(weights[each] for each in blocks)
            found.add((held, sum(caches[each] for each in blocks)))
        return found

    @cached_property
    def _room(self) -> Room:
        room = room_on(self.times.cluster.device)
        assert room is not None
        return room

    @property
    def _buffers(self) -> int:
        return round(self.rate["communication_buffer_bytes"]) * self._communicates

    @property
    def _communicates(self) -> bool:
        return self.layout.gpus > self.layout.replicas

    def _warnings(self) -> tuple[str, ...]:
        layout, caches = self.layout, self.steps.caches
        found = cluster_warnings(self.times, layout.tp, layout.groups, self._communicates)
        unchecked = {
            "expert parallelism": layout.ep > 1,
            "pipeline stages": layout.pp > 1,
            "a latent cache": caches.is_latent,
            "recurrent layers": any(not each.tokens for held in caches.held.values() for each in held),
            "fp4 arithmetic": self._has_fp4,
            "eager launches, whose time depends on the host's CPU": not self.engine.cuda_graphs,
        }
        found += [f"No checked serving run had {what}." for what, is_used in unchecked.items() if is_used]
        if layout.groups > 1 and self.engine.continuous_batching:
            found.append("Groups that share experts are taken to read their prompts in the same steps.")
        return tuple(found)
