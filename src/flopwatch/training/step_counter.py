"""Finds the cost of each step from its calls and the work around them: in a cache, by a live count, or by a replay."""

from __future__ import annotations

import time
from collections.abc import Hashable
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from flopwatch.capture import Options, Proceed
from flopwatch.errors import MonitorFailureWarning
from flopwatch.report.report import Report
from flopwatch.state.padding import MaskCount, padding_of
from flopwatch.torch_internals.modules import is_compiled, mode_count, parallel_devices, walk
from flopwatch.training.around import Around
from flopwatch.training.budget import Budget, NodeAliases
from flopwatch.training.cache import MENDED_BY_COUNTS, NEW_OUTSIDE, NEW_PATH, Answer, CostCache, Outline, OutsideCache
from flopwatch.training.costs import MatmulCost, Peaks, StepRecord
from flopwatch.training.counts import OUTSIDE, LiveCount
from flopwatch.training.interceptor import CallInterceptor, Watch
from flopwatch.training.model_calls import (
    ATTRIBUTES,
    FunctionCall,
    ModelCall,
    Path,
    Signature,
    glance_at,
    is_plain,
    results_of,
    samples_and_tokens,
    shape_of,
    signature_of,
    takes_an_iterator,
)
from flopwatch.training.modes import ModeReader
from flopwatch.training.notes import Notes
from flopwatch.training.replay import REPLAYED, replay

_RECENT_CALLS = 64
_REPLAYED_PATHS = 8
_STEADY, _READ_EVERY = 16, 4
_NO_CALLS = "they call no module, so nothing tells them apart"
_HIDDEN_BATCH = "a call's arguments do not show its batch"
_HIDDEN_RESULT = "this torch does not show a compiled function's result, nor what became of it"
_PARTIAL_BACKWARD = "a replay cannot tell which gradients a backward pass was asked for"
_BACKWARD_APART = "the backward pass meets no result of the model, as under a reentrant checkpoint around it"
_BESIDE_COMPILED = "beside compiled code, the backward pass of matmuls outside the calls is inferred from their forward"


def _is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


class _Called:
    """What is kept of a module that a step calls."""

    def __init__(self, module: nn.Module, model: nn.Module) -> None:
        members, parts = {id(member) for _, member in walk(model)}, [part for _, part in walk(module)]
        self.is_the_models = any(id(part) in members for part in parts)
        """It is the model, a part of it or a wrapper around it."""
        self.needs_replay = any(map(is_compiled, parts))
        self.devices = max(map(parallel_devices, parts))
        self.reader = ModeReader(module)
        self.structure: object = None
        self.watch: Watch | None = None
        self.latest: tuple[Any, Signature] | None = None
        """A glance at its latest call, and that call's signature."""


class _Seen(NamedTuple):
    calls: list[ModelCall]
    around: Around
    live: LiveCount | None


class StepCounter:
    """After an error of its own it counts no more. It never raises one into the user's step."""

    def __init__(self, model: nn.Module, options: Options, peaks: Peaks, notes: Notes) -> None:
        self.interceptor = CallInterceptor(model, self)
        self.report: Report | None = None
        self.device: torch.device | None = None
        """Where the latest count found most of the matmuls."""
        self.padding: list[MaskCount] = []
        """Of the calls of the step that began last."""
        self._model = model
        self._options = options
        self._peaks = peaks
        self._notes = notes
        self._cache = CostCache()
        self._outside = OutsideCache()
        self._budget = Budget()
        self._aliases = NodeAliases()
        self._modules: WeakKeyDictionary[nn.Module, _Called] = WeakKeyDictionary()
        self._has_failed = False
        self._replays = False
        self._must_search = True
        self._callless_steps = self._repeats = 0
        self._first_counted = 0
        """The index of the call at which this step's count began."""
        self._latest = StepRecord()
        """Of the latest step that was counted from its start."""
        self._usual: tuple[list[Any], Any, StepRecord] = ([], None, StepRecord())
        """The step before: the signs of its calls and of the work around them, and its record. Most repeat it."""
        self._calls: list[ModelCall] = []
        self._around = Around()
        self._open_call: ModelCall | None = None
        self._watch: Watch | None = None
        self._live: LiveCount | None = None

    def begin(self) -> None:
        self.padding = []
        if self._has_failed:
            return
        self._counts_from_start = self._budget.begin(time.perf_counter()) or self._must_search
        self._modes_at_start = mode_count()
        # Few changes show in the graph or in the weights alone, so a long run of like steps reads those less often.
        self._is_steady = self._repeats >= _STEADY and self._repeats % _READ_EVERY > 0 and not self._counts_from_start
        self._around, self._hidden_nodes = Around(self._usual[1][1] if self._is_steady else None), 0
        if self._must_search:
            self._called(self._model)
        self.interceptor.open(search=self._must_search)
        if self._counts_from_start:
            self._start_count()

    def close(self) -> _Seen:
        """Detach from the step, which has ended or failed."""
        if not self._has_failed:
            self._around.gaps.append(self._new_nodes())
        seen, self._calls, self._live = _Seen(self._calls, self._around, self._live), [], None
        try:
            if seen.live is not None:
                seen.live.close()
        finally:
            self.interceptor.close()
        return seen

    def finish(self, seen: _Seen) -> StepRecord:
        """For what `close` returned."""
        if self._has_failed:
            return StepRecord()
        calls = [(call.signature, call.reached, call.path) for call in seen.calls]
        around = seen.around.gaps, seen.around.products
        usual_calls, usual_around, step = self._usual
        is_timed = seen.live is None and not self.interceptor.missed_a_call
        if is_timed and calls and calls == usual_calls and around == usual_around:
            self._repeats += 1
            return step
        self._repeats = 0
        step = self._new_step(seen)
        self._budget.end(time.perf_counter(), self._has_counted)
        self._usual = (calls if is_timed and not self._has_counted and self._is_settled else [], around, step)
        return step

    def fail(self, error: Exception) -> None:
        self._has_failed = True
        message = f"The flopwatch monitor failed, and now only times the steps. Training is not affected. {error!r}"
        self._notes.add(message, "monitor failure", MonitorFailureWarning)

    # During the step

    def before_call(self, module: nn.Module, rerun: Proceed, args: Any, kwargs: Any) -> None:
        if self._has_failed:
            return
        index, usual = len(self._calls), self._usual[0]
        try:
            self._around.gaps.append(self._new_nodes())
            called = self._called(module)
            call = self._describe(called, module, rerun, args, kwargs)
            if kwargs or len(args) != 1 or type(args[0]) is not torch.Tensor:
                function = rerun.function if isinstance(rerun, FunctionCall) else module
                self.padding += padding_of(function, args, kwargs, to_host=True)
            # A mode that the user entered in the step must be the top one when it is left.
            may_count = self._live is None and not self._replays and mode_count() == self._modes_at_start
            may_be_new = may_count and (index >= len(usual) or usual[index][0] != call.signature)
            if may_be_new and self._cache.should_count(call, self._budget.has_time):
                self._start_count()
            if self._live is not None:
                self._live.begin_call(index, call, args, kwargs)
            self._calls.append(call)
            self._open_call = call
            if not self._replays:
                if called.watch is None or called.structure is not call.modes.structure:
                    called.watch, called.structure = Watch(module), call.modes.structure
                self._watch = called.watch
                self._watch.start()
        except Exception as error:
            self.fail(error)

    def after_call(self, output: tuple[Any, ...]) -> None:
        call, watch, self._open_call, self._watch = self._open_call, self._watch, None, None
        try:
            inside = [] if watch is None else watch.stop()
            if call is None:
                return
            results = results_of(output[0]) if output else []
            call.follow_gradients(results, self._on_gradient)
            call.shows_results = bool(output)
            if self._replays and results:
                call.result_device = results[0].device
            nodes = self._new_nodes()
            if isinstance(call.module, torch.jit.ScriptModule):  # The JIT merges its nodes after a few runs.
                nodes = 0
            call.path = Path(nodes, hash((*(() if self._replays else inside), *map(shape_of, results))))
            if self._live is not None:
                self._live.end_call(results)
        except Exception as error:
            self.fail(error)

    def _on_gradient(self) -> None:
        if self._replays:  # A checkpoint may run compiled code again.
            self.interceptor.stop_noticing()
        self._around.note_backward()

    def between_calls(self) -> None:
        try:
            if self._live is not None and not self._has_failed:
                self._live.resume()
        except Exception as error:
            self.fail(error)

    def before_compiled_code(self) -> None:
        try:
            self._use_replays()
        except Exception as error:
            self.fail(error)

    def _use_replays(self) -> None:
        self._replays = True
        if self._watch is not None:
            self._watch.stop()
        if self._live is not None:
            self._live.stand_back()

    def _start_count(self) -> None:
        self.interceptor.hear_compiled_code()
        self._first_counted = len(self._calls)
        self._around.read_the_graph()
        bounds = self._around.finished_calls()
        self._live = LiveCount(self._model, self._options, self.interceptor.listen, bounds, self._replays)

    def _new_nodes(self) -> int:
        """Since the last time. A count keeps backward on this thread, which an accelerator's is not on otherwise."""
        nodes = self._around.cross()
        if self._live is not None and any(map(_is_accelerator, self._live.macs_by_device)):
            hidden, self._hidden_nodes = self._hidden_nodes, self._live.nodes_in_backward
            nodes -= self._hidden_nodes - hidden
        return nodes

    def _called(self, module: nn.Module) -> _Called:
        if (called := self._modules.get(module)) is None:
            called = self._modules[module] = _Called(module, self._model)
            self._cache.ignored.pop(id(module), None)
            self._peaks.devices = max(self._peaks.devices, called.devices)
            if called.needs_replay or called.devices > 1:
                self._use_replays()
        return called

    def _describe(self, called: _Called, module: nn.Module, rerun: Proceed, args: Any, kwargs: Any) -> ModelCall:
        modes, glance = called.reader.read(module, self._is_steady), glance_at(args, kwargs)
        if called.latest is not None and glance is not None and called.latest[0] == (rerun, modes, glance):
            signature = called.latest[1]
        else:
            signature = signature_of((rerun, modes), args, kwargs, self._cache.ignored[id(module)])
            called.latest = (rerun, modes, glance), signature
        if changed := called.reader.changed:
            ignored = self._cache.ignored[id(module)]
            named = [((ATTRIBUTES, index), changed[index]) for index in sorted(changed)]
            signature = signature._replace(
                options=(*signature.options, *(each for each in named if each[0] not in ignored))
            )
        for earlier in self._calls[-_RECENT_CALLS:]:
            if earlier.signature == signature:
                return ModelCall(module, rerun, signature, modes, earlier.arguments, changed.copy())
        return ModelCall(module, rerun, signature, modes, (args, kwargs), changed.copy())

    # After a step that is unlike the one before

    def _new_step(self, seen: _Seen) -> StepRecord:
        calls, live = seen.calls, seen.live
        self._has_counted, self._is_settled, self._must_search = live is not None, True, False
        self._replayed: set[Hashable] = set()
        counts = {} if live is None else self._read_count(live)
        if not calls:
            return self._step_without_calls(counts.get(OUTSIDE))
        self._callless_steps = 0
        gaps = self._as_counted(seen)
        for index, count in counts.items():
            if index != OUTSIDE:
                self._cache.add(calls[index], count)
        for index, buffers in live.deciding_buffers.items() if live is not None else ():
            if index in counts and index != OUTSIDE:
                self._modules[calls[index].module].reader.follow(buffers)
        self._is_slow = live is not None
        answers = [Answer(counts[at]) if at in counts else self._of_call(call) for at, call in enumerate(calls)]
        keys = tuple([self._key(call) for call in calls])
        is_in_grad_mode, has_backward = any(call.modes.grad for call in calls), any(call.reached for call in calls)
        outline = Outline(keys, gaps, tuple(seen.around.products), is_in_grad_mode, has_backward)
        is_new = live is not None and not self._outside.has(outline)
        flops = sum(answer.cost.matmul_flops for answer in answers if answer.cost is not None)
        answers.append(self._of_outside(outline, flops, live, counts.get(OUTSIDE)))
        cost = self._total(answers)
        if cost is not None and any(answer.doubt in MENDED_BY_COUNTS for answer in answers):
            self._is_settled = False
            self._budget.want(hash(outline))
        elif live is not None:
            self._budget.got(hash(outline), is_new)
        for call in calls if self._has_counted else ():
            self._cache.drop_idle_options(call)
        own = [call for call in calls if self._modules[call.module].is_the_models]
        training = has_backward if cost is None else cost.has_backward
        step = StepRecord(cost, training, self._is_slow, *samples_and_tokens(own or calls))
        if self._counts_from_start:
            self._latest = step
        return step

    def _total(self, answers: list[Answer]) -> MatmulCost | None:
        """None if any call's cost is not known."""
        costs = [answer.cost for answer in answers if answer.cost is not None]
        if len(costs) < len(answers):
            return None
        doubts = {answer.doubt for answer in answers if answer.doubt}
        for doubt in sorted(doubts):
            self._notes.add(f"Some steps' FLOPs are estimated: {doubt}.", category=None)
        return reduce(MatmulCost.plus, costs)._replace(estimated=bool(doubts))

    def _as_counted(self, seen: _Seen) -> tuple[int, ...]:
        """Gives the calls the numbers of nodes that they have in a count, and returns the gaps with those."""
        if self._replays:
            return tuple(seen.around.gaps)
        numbers = (
            *((id(call.module), call.path.nodes) for call in seen.calls),
            *((None, gap) for gap in seen.around.gaps),
        )
        if seen.live is None or not self._first_counted:
            self._aliases.note(numbers, is_counted=seen.live is not None)
        aliases = self._aliases.as_counted
        if not aliases or seen.live is not None:
            return tuple(seen.around.gaps)
        for call in seen.calls:
            call.path = call.path._replace(nodes=aliases.get((id(call.module), call.path.nodes), call.path.nodes))
        return tuple([aliases.get((None, gap), gap) for gap in seen.around.gaps])

    def _step_without_calls(self, cost: MatmulCost | None) -> StepRecord:
        """The next step looks for a module that has no override. If there is none, nothing tells such steps apart."""
        self._callless_steps += 1
        if cost is not None and self._counts_from_start:
            self._latest = StepRecord(cost, cost.has_backward, counted=True)
            return self._latest
        self._must_search = self._callless_steps == 1
        cost = self._latest.cost and self._total([Answer(self._latest.cost, _NO_CALLS)])
        return StepRecord(cost, self._latest.training)

    def _of_call(self, call: ModelCall) -> Answer:
        has_time = self._budget.has_time
        answer = self._cache.look_up(call, has_time, self._replays)
        if self._replays and answer is not None and answer.cost is not None and self._key(call) not in self._replayed:
            is_due = self._counts_from_start and has_time
            if is_due or (answer.doubt == NEW_PATH and self._cache.paths(call) < _REPLAYED_PATHS):
                answer = None  # No count of the real call will come.
        if answer is None:
            self._is_slow |= not self._cache.paths(call)  # It was probably compiled in this step.
            self._replayed.add(self._key(call))
            self._cache.add(call, cost := self._replay(call))
            answer = Answer(cost, cost.varies if cost else "")
        if takes_an_iterator(call.signature):
            return answer._replace(doubt=_HIDDEN_BATCH)
        if isinstance(call.rerun, FunctionCall) and answer.cost is not None and answer.cost.matmul_flops:
            if not call.signature.shapes:
                return answer._replace(doubt=_HIDDEN_BATCH)
            if not call.shows_results and not answer.cost.has_backward:
                return answer._replace(doubt=_HIDDEN_RESULT)
        return answer

    def _of_outside(self, outline: Outline, flops: int, live: LiveCount | None, cost: MatmulCost | None) -> Answer:
        """`flops` are those of the step's calls, and `cost` is what its count saw around them."""
        outside = self._outside
        if self.interceptor.missed_a_call:
            return outside.look_up(outline, flops)._replace(doubt=NEW_OUTSIDE)
        if live is not None and cost is not None and not live.has_gaps:
            if self._counts_from_start:
                outside.has_early_matmuls |= live.has_early_matmuls
            if self._counts_from_start or (not self._first_counted and outside.knows_first_gap(outline)):
                if live.stands_back and cost.has_backward:
                    cost = cost._replace(varies=cost.varies or _BESIDE_COMPILED)
                elif cost.has_backward and cost.matmul_flops and not outline.has_backward:
                    cost = cost._replace(varies=cost.varies or _BACKWARD_APART)
                outside.add(outline, cost, flops)
                return Answer(cost, _BESIDE_COMPILED if live.stands_back and cost.has_backward else "")
            outside.has_matmuls |= any(cost.flops)
            outside.add_gaps(outline, self._first_counted + 1)
        return outside.look_up(outline, flops)

    def _read_count(self, live: LiveCount) -> dict[int, MatmulCost]:
        report, rows = live.results()
        if not live.stands_back:
            self._keep(report)
            self.device = torch.device(report.run.device or "cpu")
            accelerators = list(filter(_is_accelerator, live.macs_by_device))
            self._peaks.devices = max(self._peaks.devices, len(accelerators))
        elif any(row.uncounted for row in rows[OUTSIDE]):
            self._notes.add_from(replace(report, rows=tuple(rows[OUTSIDE])))
        return {
            owner: self._peaks.cost_of_call(own, report.run)._replace(varies=live.varies[owner])
            for owner, own in rows.items()
        }

    def _replay(self, call: ModelCall) -> MatmulCost | None:
        self._has_counted = True
        called = self._modules[call.module]
        if (
            call.result_device is not None
            and _is_accelerator(call.result_device)
            and not _is_accelerator(call.modes.device)
        ):
            call.modes = call.modes._replace(device=call.result_device)  # The weights are offloaded.
        try:
            with called.reader.as_it_was(call.attributes):
                report, varies, buffers = replay(self._model, call, self._options)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            message = f"flopwatch could not replay the model without weights, so such steps are only timed. {cause}"
            self._notes.add(message, "replay failure", MonitorFailureWarning)
            return None
        self._notes.log(REPLAYED)
        called.reader.follow(buffers)
        if called.is_the_models and (report.macs or self.report is None):
            self._keep(report)
            self.device = call.modes.device
        else:
            self._notes.add_from(report)
        if not is_plain(call.gradients):
            varies = varies or _PARTIAL_BACKWARD
        return self._peaks.cost_of_call(report.rows, report.run)._replace(varies=varies)

    def _keep(self, report: Report) -> None:
        if self.report is None or "backward" in report.by_phase() or "backward" not in self.report.by_phase():
            self.report = report
        self._notes.add_from(report)

    @staticmethod
    def _key(call: ModelCall) -> Hashable:
        return call.signature, call.gradients, call.path
