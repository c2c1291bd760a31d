"""Counts one of a script's steps, and times the next that does the same work. It is told where steps start and end."""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch import nn

from flopwatch.capture import Inventory, Options, Session
from flopwatch.counting.counter import session_for
from flopwatch.render import units
from flopwatch.report.records import OVERHEAD, Timing
from flopwatch.report.report import Report, with_notes
from flopwatch.script.compiled_step import CompiledStep
from flopwatch.script.facts import StepFacts, TopLevelCall, difference
from flopwatch.script.turns import Turns
from flopwatch.state.batch import total_size
from flopwatch.state.padding import padding_of, with_padding
from flopwatch.timing import fitting
from flopwatch.timing.clock import Clock, clock_of
from flopwatch.timing.compiled import KernelTimer
from flopwatch.timing.head_start import HeadStart
from flopwatch.timing.timers import ModuleTimer, OperatorTimer
from flopwatch.torch_internals.compiler import will_restore_dispatch_keys
from flopwatch.torch_internals.dispatch import StandInMode

_MOST_TRIES = 4
"""How many steps are timed in search of one like the counted step."""
_TRAINED_BRIEFLY = "The script ran backward later, but too few times for such a step to be counted."
_OWN_TIMES = "so the times are the counted step's own."


class MeasuredStep:
    def __init__(self, number: int, options: Options, bounds: str) -> None:
        self.step = 0
        """The number of the step that has begun last."""
        self.whole_steps = 0
        self.facts = StepFacts()
        self.is_running = False
        self.report: Report | None = None
        self.models: WeakSet[nn.Module] = WeakSet()
        """Modules that are not called themselves, but name their parts that are."""
        self._number = number
        self._options = options
        self._bounds = bounds
        self._session: Session | None = None
        self._timer: OperatorTimer | ModuleTimer | None = None
        self._counted: tuple[StepFacts, Inventory, Clock] | None = None
        """The counted step, until it has its times or the search for them is given up."""
        self._unlike: list[str] = []
        """For each step that was timed in vain, what it took and how it differed."""
        self.turns = Turns()
        self._compiled = CompiledStep()
        self._began_outside = False
        self._stand_in: StandInMode | None = None

    @property
    def is_wanted(self) -> bool:
        return self.step == self._number or self._counted is not None

    @property
    def is_done(self) -> bool:
        return self.step > self._number and self._counted is None

    def next_step(self) -> None:
        self.turns.next_turn(self.step + 1)
        self.end_step()
        self._compiled.history.step_ended(self.step)
        self.step += 1

    def redefine(self, bounds: str, is_first_step: bool) -> None:
        """Steps turn out to have other bounds, by which the running one is the first. It may have begun earlier."""
        self._bounds = bounds
        if not is_first_step:
            self.forget_step()
            if (earlier := self.final_report()) is not None:  # It stands if no such step is ever counted.
                self.report = with_notes(earlier, _TRAINED_BRIEFLY)
            self._counted, self._unlike, self.turns = None, [], Turns()
            self.step, self.whole_steps, self._number = 1, 0, max(self._number, 2)

    def add_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_wanted:
            self.facts.calls.append(TopLevelCall.of(module, args, kwargs))
            if len(self.facts.batches) <= self.facts.backward_passes:
                self.facts.batches.append(self.facts.calls[-1].batch)
            if self.step == self._number and not self.facts.padding.get(self.facts.backward_passes):
                self.facts.padding[self.facts.backward_passes] = padding_of(module, args, kwargs)

    def resume(self, module: nn.Module | None = None) -> None:
        self.drop_stand_in()
        self.turns.set_in_step(True)
        if self.is_running or not self.is_wanted:
            return
        if self._session is None:
            if self.step == self._number:
                clock = clock_of(module)
                self.turns.begin(self.step, clock)
                self._timer = OperatorTimer(clock, HeadStart(clock))
                self._session = session_for(None, self._options, self._compiled.observer(), self._timer)
                for model in self.models:
                    if any(part is module for part in model.modules()):
                        self._session.inventory.admit(model, caller="")
                        break
            else:
                assert self._counted is not None
                _, inventory, clock = self._counted
                clock.wait()
                self._timer = (KernelTimer if self._compiled.wants_kernels else ModuleTimer)(inventory, clock)
                self._session = self._timer.session
        self._began_outside = self.step == self._number and not will_restore_dispatch_keys()
        self._session.__enter__()
        self.is_running = True

    def pause(self, is_whole: bool = False) -> None:
        """`is_whole` says that the step may end here."""
        if self.is_running and self._session is not None:
            self.is_running = False
            self._session.__exit__(None, None, None)
            # As when the optimizer steps inside a compiled function.
            if self._began_outside and will_restore_dispatch_keys():
                self._stand_in = StandInMode().__enter__()
        self.turns.set_in_step(False)
        if is_whole:
            self.whole_steps = self.step

    def drop_stand_in(self) -> None:
        if self._stand_in is not None and not will_restore_dispatch_keys():
            self._stand_in.__exit__(None, None, None)
            self._stand_in = None

    def forget_step(self) -> None:
        """What the step has held so far was no part of it."""
        self.pause()
        self._session, self._timer, self.facts = None, None, StepFacts()

    def end_step(self) -> None:
        session, timer, facts = self._session, self._timer, self.facts
        self.forget_step()
        if self.whole_steps < self.step or session is None or timer is None:
            return
        facts.add_calls_seen_by(timer, session.inventory)
        if isinstance(timer, OperatorTimer):
            self._counted = (facts, session.inventory, timer.clock)
            self.report = self._described(session.report(), facts, session.inventory.main)
            self.turns.counted(self.report)
            self._compiled.counted()
        elif isinstance(timer, KernelTimer) and self._counted is not None:
            if not difference(self._counted[0], facts, is_first_step=self._number == 1):
                self.report, self._counted = self._compiled.with_kernels(timer, self.step), None
            elif self.step > self._number + 2 * _MOST_TRIES:
                self._counted = None
        elif self._counted is not None and self.report is not None:
            if differs := difference(self._counted[0], facts, is_first_step=self._number == 1):
                took = units.seconds(sum(timer.seconds().values()))
                self._unlike.append(f"Step {self.step} took {took}, but had {differs}")
                if len(self._unlike) < _MOST_TRIES:
                    return
                self.report = self._with_own_times(self.report)
            else:
                self.report = self._with_times(self.report, timer, facts)
                self.turns.timed(self.step)
                if self._compiled.wants_kernels:
                    return
            self._counted = None  # The script may want its model freed.

    def final_report(self) -> Report | None:
        self.end_step()
        if self.report is None:
            return None
        is_timed = self._counted is None or self._compiled.wants_kernels
        report = self.turns.added_to(self.report if is_timed else self._with_own_times(self.report))
        return self._compiled.added_to(report, self.step)

    def _with_own_times(self, counted: Report) -> Report:
        if not self._unlike:
            return with_notes(counted, f"Step {self._number + 1} never ended, {_OWN_TIMES}")
        tried = units.plural(len(self._unlike), "step")
        return with_notes(counted, f"{self._unlike[0]}. The same work did not come again in {tried}, {_OWN_TIMES}")

    def _described(self, report: Report, facts: StepFacts, model: nn.Module | None) -> Report:
        notes = [f"This is step {self._number}: {self._bounds}."]
        if len(facts.optimizers) > 1:
            notes.append(f"It holds {len(facts.optimizers)} optimizer steps: {', '.join(sorted({*facts.optimizers}))}.")
        elif len(facts.batches) > 1 and facts.backward_passes > 1:
            notes.append(f"It holds {len(facts.batches)} forward and backward passes; the inputs are the first one's.")
            samples, tokens = total_size(batch.size(model) for batch in facts.batches)
            masks = [mask for padding in facts.padding.values() for mask in padding]
            run = with_padding(report.run, masks) if masks else report.run
            report = replace(report, run=replace(run, samples=samples, tokens=tokens))
        if facts.calls_in_both_modes:
            notes.append("It calls modules of one class in both train and eval mode, and so may hold an evaluation.")
        if self._number == 1:
            notes.append("A first step holds one-off work, such as making optimizer state and compiling.")
        return with_notes(report, *notes, *facts.notes)

    def _with_times(self, counted: Report, timer: ModuleTimer, facts: StepFacts) -> Report:
        notes = [f"{self._unlike[0]}, so a later step was timed."] if self._unlike else []
        if facts.is_compiled and not facts.calls:
            notes.append("Compiled code hid the timed step's inputs. They are taken to be like the counted step's.")
        counted = with_notes(counted, *notes)

        places, operators = timer.seconds(), fitting.seconds_by_row(counted.rows)
        untimed = replace(counted, rows=tuple(row._replace(seconds=None) for row in counted.rows if row.op != OVERHEAD))
        method = f"Step {self.step}, once, in {timer.clock.name}, with only a clock at each module."
        timing = Timing(method=method, repeats=(sum(places.values()),))
        if facts.is_compiled:
            return self._compiled.timed(untimed, timing, places)
        like = f"Its inputs and layer calls matched step {self._number}, whose operators share each module's time."
        timing = replace(timing, method=f"{method} {like}")
        return fitting.with_operator_times(untimed, timing, places, operators, timer.clock)
