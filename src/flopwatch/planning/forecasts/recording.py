"""Counts one weight-free step of a target, and keeps its kernels in order, unit by unit."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from flopwatch.capture import Observer, Options, Session
from flopwatch.counting.count import count_with
from flopwatch.errors import InputError
from flopwatch.memory.packed import PackedWeights
from flopwatch.planning.forecasts.rewriting import merge_loops, with_chosen_experts
from flopwatch.planning.forecasts.splitting import split
from flopwatch.planning.forecasts.work import Access, Kernel, Kind, Unit, Value, Weight, Work, listed_experts
from flopwatch.planning.targets import step_for
from flopwatch.report import paths
from flopwatch.report.call import Call, Phase
from flopwatch.report.report import Report
from flopwatch.rules.families.contractions.attention import BACKWARD_KERNELS, FORWARD_KERNELS, Band
from flopwatch.rules.tally import Entry
from flopwatch.targets.checkpointing import repeated_blocks
from flopwatch.targets.measuring import built_target, measure_built
from flopwatch.targets.target import MAX_TOKENS, Request, Target
from flopwatch.targets.user_models import is_transformers_model
from flopwatch.torch_internals.dispatch import Args, Kwargs, flat_tensors
from flopwatch.torch_internals.tensors import has_storage, inner_tensors, key_of_storage

_PRIMES = [each for each in range(3, 200, 2) if all(each % factor for factor in range(3, each, 2))]
_ATTENTION = "flopwatch"
_FIRST, _LAST = "(first)", "(last)"
_MOST_FIXED_WORK = 0.01
_NO_PLAN = (
    "This model has no tensor-parallel plan for its blocks. A layout with --tp splits them as Megatron would, and "
    "needs such a plan from you."
)

Run = Callable[[Any, Any, Mapping[str, Any], Options, Callable[[], Iterable[Observer]]], Report]
"""Counts a step of a model and its inputs, with more observers."""


class UnevenWorkError(InputError):
    """One count cannot stand for every batch."""


def _count(model: Any, args: Any, kwargs: Mapping[str, Any], options: Options, observers: Any) -> Report:
    return count_with(model, args, kwargs, options, observers=observers)


def record(
    name: str,
    is_fused: bool = True,
    as_planned: bool = False,
    run: Run = _count,
    check: Callable[[nn.Module], None] | None = None,
    **options: Any,
) -> Work:
    """`options` are those of `count_target`. `is_fused` is of attention, and `as_planned` is as for `split`.

    `check` may refuse the model before it runs.
    """
    tapes: list[_Tape] = []

    def count(model: Any, args: Any, kwargs: Mapping[str, Any], chosen: Options) -> Report:
        def observers() -> list[Observer]:
            tapes[:] = [_Tape(model, batch)]
            return [*tapes]

        return run(model, args, kwargs, replace(chosen, memory=False), observers)

    request, measure = step_for(**options, weight_free=True, run=count)
    with ExitStack() as stack:
        target = stored = stack.enter_context(built_target(name, request))
        if stored.is_quantized:  # Its kernels are followed as plain products, and only its bytes are kept.
            request = replace(request, quantize="none")
            target = stack.enter_context(built_target(name, request))
        if not isinstance(model := target.model, nn.Module):
            raise InputError(f"A plan divides a model's layers, and {name} is no nn.Module. Name the module itself.")
        if check is not None:
            check(model)
        batch = _prime_for(model, request)
        if (request.seq or 1) * batch > MAX_TOKENS:
            raise InputError(f"A plan for this model takes up to {MAX_TOKENS // batch:,} tokens a sample. Lower --seq.")
        windows = stack.enter_context(_attention(model, is_fused))
        report = measure_built(name, target, replace(request, batch=batch), measure)
    sizes = _stored_bytes(stored.model) if stored.is_quantized else {}
    first, blocks, last = tapes[0].units(windows, sizes)
    config = _text_config(model)
    work = Work(
        name=name,
        batch=batch,
        tokens=report.run.tokens and report.run.tokens // batch,
        first=first,
        blocks=blocks,
        last=last,
        params=report.params,
        model_flops=report.model_flops // batch,
        heads=getattr(config, "num_attention_heads", None) or tapes[0].heads[0],
        key_heads=getattr(config, "num_key_value_heads", None) or tapes[0].heads[1],
        stacks=len({paths.pattern_of(each.path) for each in blocks}),
        experts=_experts_in(blocks),
        experts_chosen=chosen if isinstance(chosen := getattr(config, "num_experts_per_tok", None), int) else None,
        multiplies_in_fp8=any("fp8" in words.lower() for words in stored.recipe),
        given=tuple(tapes[0].given),
        freed=tuple(tapes[0].freed),
        recipe=stored.recipe,
        notes=(*_notes(report, stored), *tapes[0].notes),
    )
    for unit in work.units:
        merge_loops(unit, batch)
    _check_growth(work)
    if last.backward:  # Serving knows how many experts a small batch reads, and scales them itself.
        work = with_chosen_experts(work)
    plan = _plan_of(model)
    fault = split(work, plan, as_planned)
    is_derived = as_planned and not fault and not any("*" in pattern for pattern in plan)
    return replace(work, cannot_split=fault, notes=(*work.notes, *[_NO_PLAN] * is_derived, *_limits_of(work)))


def _limits_of(work: Work) -> Iterator[str]:
    """Where the layouts of a training step are less exact for this model."""
    if not work.last.backward or work.last.stream is None:
        return
    size, blocks = work.last.stream.bytes, dict.fromkeys(work.blocks)
    made = [each.value for unit in blocks for kernel in unit.forward for each in kernel.writes]
    if any(unit.stream and unit.stream.bytes != size for unit in work.blocks[1:]) or any(
        value.is_shared and value.grows and value.bytes >= size for value in made
    ):
        yield (
            "A pipeline is taken to send one tensor between its stages, as large as the last block's output. This "
            "model's blocks hand on others too, or other sizes, so its traffic may be higher."
        )
    experts = [weight for unit in blocks for weight in unit.weights if weight.is_expert]
    if experts and not any(each.is_split for each in experts):
        yield "The model's tensor-parallel plan leaves its experts whole, so only --ep divides them."


def _notes(report: Report, stored: Target) -> tuple[str, ...]:
    notes = [*stored.notes, *report.run.notes]
    if report.uncounted:
        listed = ", ".join(sorted({row.op for row in report.rows if row.uncounted}))
        notes.append(f"These operators are uncounted, so their arithmetic is missing from the forecast: {listed}.")
    return tuple(dict.fromkeys(notes))


def _check_growth(work: Work) -> None:
    kernels = [each for unit in (work.first, *work.blocks, work.last) for each in unit.forward]
    macs = [each.macs for each in kernels]
    if not sum(macs):
        raise InputError(f"{work.name} has no matrix products, so there is nothing to lay out over a cluster.")
    if sum(each for each in macs if each % work.batch) > _MOST_FIXED_WORK * sum(macs):
        if any(each.is_expert and each.macs % work.batch for each in kernels):
            raise UnevenWorkError(
                f"{work.name} runs its experts one at a time, so one count cannot stand for every batch. A plan needs "
                "them in one grouped product, as Transformers 5 runs them by default."
            )
        raise UnevenWorkError(
            f"The work of {work.name} does not grow in proportion to its batch, so one count cannot stand for every "
            "micro-batch. If it splits its tokens into pieces, choose a --seq that is a power of two."
        )


def _text_config(model: Any) -> Any:
    return model.config.get_text_config() if is_transformers_model(model) else None


def _prime_for(model: nn.Module, request: Request) -> int:
    sizes = {size for each in itertools.chain(model.parameters(), model.buffers()) for size in each.shape}
    sizes |= {size for spec in request.inputs for size in spec.shape[1:]} | set(request.size or ())
    config = _text_config(model)
    sizes |= {each for each in vars(config).values() if isinstance(each, int)} if config else set()
    if request.seq is not None:
        sizes |= {request.seq, request.seq + 1}
    return next(prime for prime in _PRIMES if all(size % prime for size in sizes if size > 0))


def _plan_of(model: nn.Module) -> dict[str, str]:
    """Transformers' styles of tensor parallelism, by the pattern of a path from the root."""
    found: dict[str, str] = {}
    for path, module in model.named_modules():
        if is_transformers_model(module):
            plan = getattr(module, "_tp_plan", None) or {}
            found |= {paths.join(path, pattern): str(style) for pattern, style in plan.items()}
    return found


def _experts_in(blocks: Iterable[Unit]) -> int:
    """In one layer. They are stacked in one weight, or are the members of a list."""
    most = 0
    for unit in blocks:
        weights = [each for each in unit.weights if each.is_expert]
        stacked = (each.shape[0] for each in weights if len(each.shape) == 3)
        most = max(most, listed_experts(each.module for each in weights), *stacked)
    return most


def _stored_bytes(model: Any) -> dict[str, int]:
    """Of each module's own weights, with their scales."""
    packed, sizes = PackedWeights(), {}
    for path, module in model.named_modules():
        held = [*module.parameters(recurse=False), *packed.tensors_of(module)]
        storages = [inner.untyped_storage() for each in held for inner in inner_tensors(each)]
        sizes[path] = sum({key_of_storage(each): each.nbytes() for each in storages}.values())
    return sizes


@contextmanager
def _attention(model: Any, is_fused: bool) -> Iterator[dict[str, int]]:
    """Runs a Transformers model's attention as trainers do, with no mask in memory. Gives each layer's window."""
    windows: dict[str, int] = {}
    modules = {module: path for path, module in model.named_modules()}
    parts = [each for each in modules if is_transformers_model(each) and (not is_fused or _takes_any_attention(each))]
    if not parts:
        yield windows
        return
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def attend(module: nn.Module, query: Any, key: Any, value: Any, mask: Any = None, **given: Any) -> Any:
        chunk = getattr(module, "use_rope", False) and getattr(module.config, "attention_chunk_size", None)
        if window := given.get("sliding_window") or chunk:
            windows[modules[module]] = window
        kept = given.keys() & {"dropout", "scaling", "is_causal", "position_bias"}
        mask = given.get("attention_mask", mask)
        return sdpa_attention_forward(module, query, key, value, mask, **{name: given[name] for name in kept})

    with ExitStack() as undo:
        ALL_ATTENTION_FUNCTIONS[_ATTENTION] = attend
        undo.callback(ALL_ATTENTION_FUNCTIONS.__delitem__, _ATTENTION)
        for config in [each.config for each in parts]:
            undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
            config._attn_implementation_internal = _ATTENTION if is_fused else "eager"
        yield windows


def _takes_any_attention(model: Any) -> bool:
    return bool(getattr(model, "_supports_attention_backend", False))


def _is_expert(path: str) -> bool:
    return "experts" in path.split(".")


class _Event(NamedTuple):
    module: str
    phase: Phase
    call: int
    reads: list[Access]
    writes: list[Access]


class _Tape(Observer):
    """Keeps each operator that is no view, with the storages that it reads and writes."""

    def __init__(self, model: Any, batch: int) -> None:
        self._model, self._batch = getattr(model, "__self__", model), batch
        self._values: dict[int, Value] = {}
        self._events: list[_Event] = []
        self._weights: list[Weight] = []
        self._watches: dict[Value, weakref.ref[Any]] = {}
        self._freed_after: dict[int, list[Value]] = {}
        """By the `id` of an event."""
        self.given: list[Value] = []
        self.freed: list[tuple[Value, Kernel]] = []
        self.notes: list[str] = []
        self.heads: tuple[int | None, int | None] = (None, None)

    def start(self, session: Session, undo: ExitStack) -> None:
        self._tally = session.tally
        undo.callback(self._watches.clear)
        for name, tensor in self._model.named_parameters():
            path = paths.parent_of(name)
            weight = Weight(path, tuple(tensor.shape), tensor.numel(), tensor.nbytes, tensor.requires_grad)
            weight.is_expert = _is_expert(path)
            self._weights.append(weight)
            if has_storage(tensor):
                value = Value(tensor.untyped_storage().nbytes(), False, weight, is_expert=weight.is_expert)
                self._values[key_of_storage(tensor.untyped_storage())] = value

    def after_call(self, entry: Entry, args: Args, kwargs: Kwargs, result: Any) -> None:
        (module, phase), index = entry
        call = self._tally.calls[index]
        if call.outputs == () and not call.args:
            return
        given = self._accesses(flat_tensors((args, tuple(kwargs.values()))), None)
        made = self._accesses(flat_tensors(result), given)
        self._events.append(_Event(module, phase, index, list(given.values()), list(made.values())))

    def _accesses(self, tensors: list[torch.Tensor], given: Mapping[int, Access] | None) -> dict[int, Access]:
        """By storage. A result that is in none of the `given` ones is new, though a freed one may have had its key."""
        found: dict[int, Access] = {}
        for tensor in filter(has_storage, tensors):
            storage = tensor.untyped_storage()
            key, size = key_of_storage(storage), storage.nbytes()
            value = self._values.get(key)
            if value is None or value.bytes != size or not (given is None or key in given or key in found):
                value = self._values[key] = Value(size, size % self._batch == 0)
                if given is None:
                    self.given.append(value)
                else:
                    self._watches[value] = weakref.ref(storage, partial(self._free, value))
            found[key] = Access(value, min(size, tensor.nbytes + (found[key].bytes if key in found else 0)))
        return found

    def _free(self, value: Value, _: object) -> None:
        if self._events:
            self._freed_after.setdefault(id(self._events[-1]), []).append(value)

    def units(self, windows: Mapping[str, int], stored: Mapping[str, int]) -> tuple[Unit, tuple[Unit, ...], Unit]:
        self._store(stored)
        events = self._by_unit()
        streams = _link(events)
        read = {path: _weights_read(own) for path, own in events.items()}
        idle = set(self._weights).difference(*read.values())
        for weight in idle:
            weight.is_trained = False
        read[_FIRST] += [each for each in self._weights if each in idle]
        self._give_one_owner(read)
        alike: dict[object, Unit] = {}
        units = []
        for path, own in events.items():
            sizes = tuple((each.bytes, each.is_trained) for each in read[path])
            key = (path in (_FIRST, _LAST) and path, sizes, *((each.call, windows.get(each.module)) for each in own))
            if key not in alike:
                unit = alike[key] = Unit(path, weights=read[path], stream=streams.get(path))
                for event in own:
                    kernels = unit.forward if event.phase == "forward" else unit.backward
                    if kernel := self._kernel(event, windows.get(event.module)):
                        kernels.append(kernel)
                    self.freed += [
                        (value, last) for value in self._freed_after.get(id(event), ()) for last in kernels[-1:]
                    ]
            units.append(alike[key])
        return units[0], tuple(units[1:-1]), units[-1]

    def _give_one_owner(self, read: dict[str, list[Weight]]) -> None:
        """A block leaves a shared weight to the ends, or to the first block that reads it."""
        owned, shared = {*read[_FIRST], *read[_LAST]}, []
        for path in [path for path in read if path not in (_FIRST, _LAST)]:
            shared += [each for each in read[path] if each in owned]
            read[path] = [each for each in read[path] if each not in owned]
            owned.update(read[path])
        if shared:
            self.notes.append(
                f"Several parts of the model share the weights of {shared[0].module or 'its root'}. They count once, "
                "though each stage of a pipeline that uses them would hold a copy."
            )

    def _store(self, stored: Mapping[str, int]) -> None:
        for path, members in itertools.groupby(self._weights, lambda weight: weight.module):
            weights = list(members)
            plain = sum(each.bytes for each in weights)
            if 0 < stored.get(path, plain) < plain:
                for weight in weights:
                    weight.bytes, weight.is_quantized = weight.bytes * stored[path] // plain, True

    def _by_unit(self) -> dict[str, list[_Event]]:
        """In the order of forward. What runs between two blocks goes with the earlier one."""
        path_of = {module: path for path, module in self._model.named_modules()}
        blocks = {path_of[each] for each in repeated_blocks(self._model)}
        modules = {each.module for each in self._events}
        block_of = {path: next((each for each in paths.lineage(path) if each in blocks), None) for path in modules}
        forward = [each for each in self._events if each.phase == "forward"]
        end = max((index for index, each in enumerate(forward) if block_of[each.module]), default=len(forward))
        found: dict[str, list[_Event]] = {_FIRST: []}
        between: dict[str, str] = {}
        unit, layers = _FIRST, {each.module for each in self._weights}
        for index, event in enumerate(forward):
            unit = block_of[event.module] or (_LAST if index > end else unit)
            found.setdefault(unit, []).append(event)
            if unit in blocks and event.module in layers:
                between.setdefault(event.module, unit)
        found.setdefault(_LAST, [])
        backward = [each for each in self._events if each.phase != "forward"]
        end = max((index for index, each in enumerate(backward) if block_of[each.module]), default=-1)
        unit = _LAST
        for index, event in enumerate(backward):
            unit = block_of[event.module] or (_FIRST if index > end else unit)
            own = between.get(event.module, unit) if unit in blocks else unit
            found[own if own in found else _FIRST].append(event)
        return found

    def _kernel(self, event: _Event, window: int | None) -> Kernel | None:
        call, charges = self._tally.calls[event.call], self._tally.price(event.call)
        moved, macs = sum(each.bytes for each in charges), sum(each.macs for each in charges)
        reads = event.reads
        if not moved and not macs and not any(each.uncounted for each in charges):
            return None
        # Such as a look-up, which reads few of its table's rows.
        if reads and moved and (unread := sum(each.bytes for each in reads + event.writes) - moved) > 0:
            largest = max(reads, key=lambda access: access.bytes)
            reads = [each._replace(bytes=max(each.bytes - unread, 0)) if each is largest else each for each in reads]
        if call.op == "aten::_to_copy" and reads[0].value.weight is not None:
            event.writes[0].value.weight = reads[0].value.weight
        places = FORWARD_KERNELS.get(call.op) or BACKWARD_KERNELS.get(call.op)
        kind: Kind = "attention" if places else "product" if macs else "other"
        kernel = Kernel(call.op, event.module, kind, tuple(reads), tuple(event.writes), charges[0].dtype, macs)
        kernel.repeated_macs = sum(each.macs for each in charges if "recompute" in (each.phase, event.phase))
        kernel.is_expert = _is_expert(event.module)
        if kind == "product" and call.output_tensors and call.output_tensors[0].shape:
            kernel.columns = call.output_tensors[0].shape[-1]
        for access in event.writes:
            access.value.is_expert = kernel.is_expert
        if places:
            self._describe_attention(kernel, call, places, window)
        return kernel

    def _describe_attention(self, kernel: Kernel, call: Call, places: Any, window: int | None) -> None:
        specs = call.args[places.query : places.query + 3]
        query, key = specs[0].shape, specs[1].shape
        kernel.attended_bytes = (specs[0].nbytes, specs[1].nbytes + specs[2].nbytes)
        heads, length = (-2, -3) if places.heads_last else (-3, -2)
        is_causal = places.causal is not None and bool(call.arg(places.causal, "is_causal"))
        before = window and window - 1
        band = Band(before=before, after=0 if is_causal else before, from_end=True)
        kernel.unmasked = band.pairs(query[length], key[length]) / max(query[length] * key[length], 1)
        kernel.keys, kernel.head_width = min(key[length], window or key[length]), query[-1]
        kernel.sequence = key[length]
        self.heads = (math.gcd(self.heads[0] or 0, query[heads]), math.gcd(self.heads[1] or 0, key[heads]))


def _weights_read(events: Iterable[_Event]) -> list[Weight]:
    return list(dict.fromkeys(each.value.weight for event in events for each in event.reads if each.value.weight))


def _link(events: Mapping[str, list[_Event]]) -> dict[str, Value]:
    """Marks the values that pass between units, and returns the input of each."""
    maker: dict[Value, str] = {}
    in_forward: set[Value] = set()
    for path, own in events.items():
        for event in own:
            for value, _ in event.writes:
                if all(value is not each.value for each in event.reads):
                    maker[value] = path
                    in_forward.update([value] * (event.phase == "forward"))
    streams = {}
    for before, (path, own) in zip([None, *events], events.items(), strict=False):
        foreign = [(event, each.value) for event in own for each in event.reads if maker.get(each.value, path) != path]
        handed = [value for event, value in foreign if event.phase == "forward" and maker[value] == before]
        if growing := [value for value in handed if value.grows]:
            streams[path] = max(growing, key=lambda value: value.bytes)
        for event, value in foreign:
            value.leaves = True
            value.is_shared |= event.phase != "forward" and value in in_forward and value is not streams.get(path)
    return streams
