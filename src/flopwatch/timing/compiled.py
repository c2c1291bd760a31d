"""Times inside compiled code: a clock at each of Inductor's launches, and the eager step that says whose they are."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from flopwatch.capture import COMPILED_CODE, KERNEL_LAUNCH, Inventory, Observer, Proceed, Session
from flopwatch.render import units
from flopwatch.report.compilation import Compilation, CompiledKernel
from flopwatch.report.records import Place, Timing
from flopwatch.report.report import Report, with_notes
from flopwatch.rules.tally import BETWEEN_OPERATORS, Entry, Tally
from flopwatch.timing import fitting
from flopwatch.timing.clock import Clock
from flopwatch.timing.origins import Launch, Operation, origins
from flopwatch.timing.timers import ModuleTimer
from flopwatch.torch_internals import inductor
from flopwatch.torch_internals.autograd import current_node

_AS_COMPILED = "Compiled code was timed as compiled and counted eagerly"
NO_KERNELS = (
    "The parts of compiled modules have no times, since no kernel was seen. Only Inductor's are, and not inside a CUDA "
    "graph or a C++ wrapper."
)
_SHARED = (
    "A fused kernel is shared among its modules by the bytes that they would move unfused, which is an estimate. "
    "Entering and leaving a graph is the time of the module that was compiled."
)
_NOTED_SHARE = 0.01
_NUMBER = re.compile(r"_\d+$")


class EagerStep(Observer):
    """What a counted step did, in order, and which modules ran each Python function of its compiled code."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._functions: dict[CodeType, set[str]] = defaultdict(set)
        self._path = ""
        self.has_compiled_code = False

    def start(self, session: Session, undo: ExitStack) -> None:
        self._session, self._undo = session, undo.enter_context(ExitStack())
        undo.enter_context(COMPILED_CODE.listening(self._follow_functions))

    def after_call(self, entry: Entry, *call: Any) -> None:  # type: ignore[override]
        self._entries.append(entry)

    def after_move(self, levels: int) -> None:
        if current_node() is None:
            self._path = self._session.place()[0]

    def _follow_functions(self, runs_compiled: bool) -> None:
        """It slows Python down, so it waits for compiled code, whose eager times are of no use anyway."""
        if not self._session.is_watching:
            return
        self.has_compiled_code = True
        if sys.getprofile() is None:
            self._undo.callback(sys.setprofile, None)
            sys.setprofile(self._note_function)

    def _note_function(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            self._functions[frame.f_code].add(self._path)

    def functions(self) -> dict[CodeType, tuple[str, ...]]:
        """Empty if another profiler was running."""
        inventory = self._session.inventory
        rank = {path: number for number, (path, _) in enumerate(inventory.members)}
        return {
            code: tuple(dict.fromkeys(map(inventory.final_path, sorted(found, key=lambda path: rank.get(path, -1)))))
            for code, found in self._functions.items()
        }

    def operations(self) -> list[Operation]:
        """Without views, which no kernel computes."""
        known = {entry: self._operation(entry) for entry in set(self._entries)}
        return [operation for entry in self._entries if (operation := known[entry]) is not None]

    def _operation(self, entry: Entry) -> Operation | None:
        (path, phase), index = entry
        place, call = (self._session.inventory.final_path(path), phase), self._session.tally.calls[index]
        # A tally knows how one call is shared among the modules and phases that it works for.
        alone = Tally()
        alone.add((place, alone.index_of(call)), seconds=1.0)
        rows = alone.rows()
        macs, moved = sum(row.macs for row in rows), sum(row.bytes for row in rows)
        if not (macs or moved or any(row.uncounted for row in rows)):
            return None
        parts = tuple(((row.module, row.phase), row.seconds or 0.0) for row in rows)
        return Operation(place, call, macs, moved, parts)


class KernelTimes(NamedTuple):
    """Of one pass."""

    seconds: dict[tuple[Place, str], float]
    """All of its time, by place and by kernel. The name is empty for time in no kernel."""
    calls: Counter[str]
    unplaced: float = 0.0
    """The seconds of kernels whose operators were not found."""


class KernelTimer(ModuleTimer):
    """A launch's lap is kept under its number, from 1. The wrapper's work to prepare it is under the negative."""

    def __init__(self, inventory: Inventory, clock: Clock) -> None:
        super().__init__(inventory, clock)
        self._launches: list[Launch] = []
        self._graph_runs = 0

    def start(self, session: Session, undo: ExitStack) -> None:
        undo.enter_context(KERNEL_LAUNCH.listening(self._launch))
        super().start(session, undo)

    def _launch(self, proceed: Proceed, site: inductor.Site, kernel: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        if not self._session.is_watching:
            return proceed(site, kernel, *args, **kwargs)
        place, number = self._place, len(self._launches) + 1
        self._unread.append(((place, BETWEEN_OPERATORS if site.is_first else -number), self._lap()))
        self._graph_runs += site.is_first
        fills = tuple((self._graph_runs, buffer) for buffer in site.buffers)
        shapes = () if site.is_generated else tuple(tuple(each.shape) for each in args if isinstance(each, Tensor))
        self._launches.append(Launch(site.name, site.is_generated, fills, shapes))
        self._skip()
        result = proceed(site, kernel, *args, **kwargs)
        self._unread.append(((place, number), self._lap()))
        return result

    def times(self, operations: Iterable[Operation]) -> KernelTimes:
        called = self.seconds()
        if not self._launches:
            return KernelTimes({(place, ""): seconds for place, seconds in called.items()}, Counter())
        inlined: dict[Place, list[Operation]] = defaultdict(list)
        for operation in operations:
            inlined[fitting.holder_of(operation.place, called)].append(operation)

        laps: dict[int, float] = {}
        launched: dict[Place, list[int]] = defaultdict(list)
        times: dict[tuple[Place, str], float] = defaultdict(float)
        for ((path, phase), number), seconds in self._read().items():
            laps[number] = seconds
            if number == BETWEEN_OPERATORS:  # Adding to a gradient stays with the weight's owner, called or not.
                times[(self.session.inventory.final_path(path), phase), ""] += seconds
            elif number > 0:
                launched[self._called_place((path, phase))].append(number)

        unplaced = 0.0
        for holder, numbers in launched.items():
            launches = [self._launches[number - 1] for number in numbers]
            for number, launch, found in zip(numbers, launches, origins(launches, inlined[holder]), strict=True):
                unplaced += 0.0 if found else laps[number]
                for place, share in _shares(found) or [(holder, 1.0)]:
                    times[place, _name_of(launch)] += share * laps[number]
                    times[place, ""] += share * laps.get(-number, 0.0)
        return KernelTimes(dict(times), Counter(map(_name_of, self._launches)), unplaced)


def _shares(operations: list[Operation]) -> list[tuple[Place, float]]:
    whole = sum(each.bytes or 1 for each in operations)
    return [(place, share * (each.bytes or 1) / whole) for each in operations for place, share in each.parts]


def _name_of(launch: Launch) -> str:
    return _NUMBER.sub("", launch.name) if launch.is_generated else launch.name


def with_kernel_times(counted: Report, timing: Timing, passes: list[KernelTimes], when: str) -> Report:
    """`when` says where the kernels were timed, as in "in further passes"."""
    places: dict[Place, float] = defaultdict(float)
    by_name: dict[str, float] = defaultdict(float)
    for (place, name), seconds in fitting.least_disturbed([each.seconds for each in passes]).items():
        places[place] += seconds
        by_name[name] += seconds
    if not (calls := passes[0].calls):
        return with_coarse_times(counted, timing, places, NO_KERNELS)
    scaled = f"Its kernels were timed {when}, and scaled to add up to the step."
    method = f"{timing.method} {_AS_COMPILED}. {scaled} {_SHARED}"
    report = fitting.with_module_times(counted, replace(timing, method=method), places)
    whole = sum(places.values()) or 1.0
    scale = (report.seconds or 0.0) / whole
    kernels = [CompiledKernel(name=name, calls=calls[name], seconds=by_name[name] * scale) for name in calls]
    kernels.sort(key=lambda kernel: -kernel.seconds)
    report = replace(report, compilation=Compilation(kernels=tuple(kernels)))
    if (unplaced := min(each.unplaced for each in passes)) > _NOTED_SHARE * whole:
        share = units.share(min(unplaced, whole), whole)
        return with_notes(report, f"{share} of the time is in kernels of unknown origin, and stays with their caller.")
    return report


def with_coarse_times(counted: Report, timing: Timing, places: Mapping[Place, float], why: str) -> Report:
    method = f"{timing.method} {_AS_COMPILED}, so its parts have counts but no times."
    return with_notes(fitting.with_module_times(counted, replace(timing, method=method), places), why)
