"""The events of a trace that matter: what their names mean, and which one on the CPU launched each kernel of a GPU."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Struct

from flopwatch.errors import InputError
from flopwatch.importers.trace.arguments import pack_arguments
from flopwatch.importers.trace.file import MAX_EVENT_DEPTH
from flopwatch.importers.trace.host import HostActivity, activity_of_annotation, activity_of_runtime_call
from flopwatch.importers.trace.kernels import Kernel, KernelName, Launch, kernel_name
from flopwatch.importers.trace.layout import Args, Entry, whole_number
from flopwatch.report.call import Call
from flopwatch.report.device_time import LONGEST_LAUNCH, SLOW_LAUNCH
from flopwatch.rules import table

MODULE = "nn.Module: "
BACKWARD_NODE = "autograd::engine::evaluate_function: "
OPTIMIZER = "Optimizer."
COMPILED_GRAPH = "## Call CompiledFxGraph"
BUCKET_COPY = "torch.distributed.ddp.reducer::"
HANDLERS = ("PythonDispatchMode", "PythonSubclass")
"""These stand between an operator and what a dispatch mode or a tensor subclass really runs for it."""
COLLECTIVE = ("nccl:", "xccl:")
"""The one event of a collective that records the dtype."""
COLLECTIVE_CALL = "record_param_comms"

NONE = None
"""The sequence number of an event that has none."""

_COLLECTIVE_ON_CPU = ("gloo:", "mpi:")
_MARKERS = (MODULE, OPTIMIZER, COMPILED_GRAPH, *COLLECTIVE)
_OPERATOR = re.compile(r"(?!prim::|profiler::)\w+::\w+")
_GENERATED_CPU_KERNEL = re.compile(r"(graph_\d+_)?(cpp_)?fused_\w+")
_STEP = re.compile(r"ProfilerStep#(\d{1,18})")
_NO_ARGS = Args()
_LONGEST_LAUNCH = LONGEST_LAUNCH * 1e9
_SHORTEST_FRAME = 20_000
"""In nanoseconds. A shorter Python call explains no gap worth naming."""


@dataclass(slots=True, eq=False)
class Label:
    """What equal events share: there is one for each name with each list of arguments."""

    name: str
    op: str = ""
    """The name in the rule table. Empty for an event that is no operator."""
    rule: table.Rule | None = None
    arguments: bytes = b""
    hierarchy: str = ""
    """The TorchScript modules around the event."""
    collective: Args | None = None
    """Its arguments, if they describe one."""
    moves_context: bool = False
    """Whether it may change the module or the phase of what is inside it."""
    completed: Call | None = None
    """Its call, where other events add to what its own arguments say."""
    call: int | None = None
    """Its index in the tally, once that is known not to depend on the events inside it."""


_LAUNCH = Label("")


class Event(Struct, gc=False, eq=False):
    """One event on a CPU thread, with those inside its span. Times are in nanoseconds."""

    label: Label
    start: int
    end: int
    sequence: object = NONE
    external_id: object = None
    position: int | None = None
    """The event's place in the file's array, where the timeline keeps those."""
    kernels: Sequence[Kernel] = ()
    """Those that it launched itself."""
    children: Sequence[Event] = ()

    def descendants(self) -> Iterator[Event]:
        """In the order in which they started."""
        pending = list(reversed(self.children))
        while pending:
            event = pending.pop()
            yield event
            pending += reversed(event.children)

    def all_kernels(self) -> Sequence[Kernel]:
        found = list(self.kernels)
        for child in self.children:
            found += child.all_kernels() if child.children else child.kernels
        return found


class BadEventError(Exception):
    """Its argument is the event's position."""


class Timeline:
    """Takes events in any order. Nesting is implied by time alone, so nothing is known until the last one is in.

    Times count from a whole microsecond near the first event, which keeps all the digits that a float has of them.
    """

    def __init__(self, keeps_positions: bool = False) -> None:
        self.kernels: list[Kernel] = []
        self.steps: dict[int, tuple[int, int]] = {}
        """The start and end of each ProfilerStep."""
        self.host = HostActivity()
        self.cpu_collectives: list[Event] = []
        """Those of gloo, on its own threads."""
        self.kernels_without_time = 0
        self.has_operators = self.has_shapes = self.has_modules = False
        self._keeps_positions = keeps_positions
        self._position = 0
        self._origin: float | None = None
        self._threads: dict[object, list[Event]] = defaultdict(list)
        self._launches: dict[object, Launch] = {}
        self._readers: dict[str, Callable[[Entry, Args, int, int], None] | None] = {}
        self._labels: dict[object, Label] = {}
        self._kernel_names: dict[str, KernelName] = {}
        self._shared: dict[object, tuple[object, object]] = {}

    def add(self, entries: Sequence[Entry]) -> None:
        """Those that come next in the file."""
        readers, origin = self._readers, self._origin
        try:
            for self._position, entry in enumerate(entries, self._position):  # noqa: B020
                if entry.ph != "X":
                    continue
                read = readers[entry.cat] if entry.cat in readers else self._reader_of(entry.cat)
                if read is not None:
                    if origin is None:
                        origin = self._origin = float(math.floor(entry.ts))  # type: ignore[arg-type]
                    start = round((entry.ts - origin) * 1000)  # type: ignore[operator]
                    length = round(entry.dur * 1000) if entry.dur > 0 else 0  # type: ignore[operator]
                    read(entry, entry.args or _NO_ARGS, start, start + length)
        except (AttributeError, TypeError):
            raise BadEventError(self._position) from None
        self._position += bool(entries)

    @property
    def lacks_scalars(self) -> bool:
        """Whether its convolutions have shapes and no settings."""
        labels = self._labels.values()
        return any(label.op == "aten::convolution" and label.arguments.endswith(b"null") for label in labels)

    def nest(self) -> list[Event]:
        """The outermost events of all threads, by their start. Call it once, after the last `add`."""
        roots = self._join()
        for thread, events in self._threads.items():
            self.host.add_outermost(thread, outermost := _nested(events))
            roots += outermost
        roots.sort(key=attrgetter("start"))
        return roots

    def _reader_of(self, category: str) -> Callable[[Entry, Args, int, int], None] | None:
        name, read = category.lower(), None
        if name in ("cpu_op", "operator", ""):
            read = self._add_operator
        elif name in ("python_function", "user_annotation"):
            read = self._add_python_call if name == "python_function" else self._add_annotation
        elif name.endswith(("runtime", "_driver")):
            read = self._add_runtime_call
        elif name in ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset"):
            read = self._add_kernel if name == "kernel" else self._add_copy
        elif name == "mtia_ccp_events":
            read = self._add_mtia_event
        self._readers[category] = read
        return read

    def _add_operator(self, entry: Entry, args: Args, start: int, end: int) -> None:
        label = self._labels.get(entry.name) or self._plain_label(entry.name, args)
        sequence = NONE if args.sequence is None else whole_number(args.sequence)
        if label.op:
            if args.shapes or args.old_shapes:
                self.has_shapes = True
                if label.rule is None or not label.rule.is_view:
                    label = self._variant(label, pack_arguments(args))
        elif args.forward_thread and not label.name.startswith(BACKWARD_NODE):
            name = f"{BACKWARD_NODE}{label.name}"  # Older releases mark a backward node in no other way.
            label = self._labels.get(name) or self._plain_label(name, args)
        elif sequence is NONE and not label.moves_context and self._add_mark(entry, args, start, end):
            return  # Older releases list annotations as operators.
        elif args.collective or label.name.startswith(COLLECTIVE):
            label = Label(label.name, arguments=pack_arguments(args), collective=_description(args))
        if args.hierarchy:
            self.has_modules = True
            label = self._variant(label, label.arguments, str(args.hierarchy))
        position = self._position if self._keeps_positions else None
        self._threads[entry.pid, entry.tid].append(Event(label, start, end, sequence, args.external_id, position))

    def _add_python_call(self, entry: Entry, args: Args, start: int, end: int) -> None:
        if entry.name.startswith(MODULE):
            self._add_annotation(entry, args, start, end)
        elif end - start >= _SHORTEST_FRAME:
            self.host.add_frame((entry.pid, entry.tid), start, end, entry.name)

    def _add_annotation(self, entry: Entry, args: Args, start: int, end: int) -> None:
        """Most tell nothing about the operators inside them."""
        name, thread = entry.name, (entry.pid, entry.tid)
        if name.startswith(_MARKERS):
            self.has_modules |= name.startswith(MODULE)
            label = self._variant(self._labels.get(name) or self._plain_label(name, args), pack_arguments(args))
            self._threads[thread].append(Event(label, start, end))
        elif not self._add_mark(entry, args, start, end):
            self.host.add_frame(thread, start, end, name)

    def _add_mark(self, entry: Entry, args: Args, start: int, end: int) -> bool:
        """Notes what an annotation says of its time. Returns whether that is all there is to it."""
        name = entry.name
        if name.startswith("ProfilerStep#"):
            if step := _STEP.fullmatch(name):
                self.steps[int(step[1])] = start, end
            return True
        if name.startswith(_COLLECTIVE_ON_CPU) and "::" not in name:
            self.cpu_collectives.append(Event(Label(name, arguments=pack_arguments(args)), start, end))
            return True
        if activity := activity_of_annotation(name):
            self.host.add_activity((entry.pid, entry.tid), start, end, activity)
        return False

    def _add_runtime_call(self, entry: Entry, args: Args, start: int, end: int) -> None:
        thread = entry.pid, entry.tid
        thread = self._shared.setdefault(thread, thread)
        if activity := activity_of_runtime_call(entry.name):
            self.host.add_activity(thread, start, end, activity)
        elif end - start >= _LONGEST_LAUNCH and "Launch" in entry.name:
            self.host.add_activity(thread, start, end, SLOW_LAUNCH)
        if args.correlation not in self._launches:
            self._launches[args.correlation] = Launch(start, end, thread, "GraphLaunch" in entry.name)

    def _add_kernel(self, entry: Entry, args: Args, start: int, end: int, copied_bytes: int | None = None) -> None:
        if not entry.ts and not entry.dur:  # The device's record was never completed.
            self.kernels_without_time += 1
            return
        name = self._kernel_names.get(entry.name)
        if name is None:
            name = self._kernel_names[entry.name] = kernel_name(entry.name, is_copy=copied_bytes is not None)
        stream = entry.pid if args.device is None else args.device, entry.tid if args.stream is None else args.stream
        external_id = args.old_external_id if args.external_id is None else args.external_id
        hash((external_id, args.correlation))  # A list or an object here is a bad event, and later a crash.
        stream, collective = self._shared.setdefault(stream, stream), _description(args) if args.collective else None
        self.kernels.append(
            Kernel(name, start, end, stream, external_id, args.correlation, copied_bytes or 0, collective)
        )

    def _add_copy(self, entry: Entry, args: Args, start: int, end: int) -> None:
        self._add_kernel(entry, args, start, end, whole_number(args.copied_bytes or args.mtia_copied_bytes) or 0)

    def _add_mtia_event(self, entry: Entry, args: Args, start: int, end: int) -> None:
        if entry.name == "dma_request":
            self._add_copy(entry, args, start, end)
        elif not entry.name.startswith("event_"):  # A stream that waits for another does no work.
            self._add_kernel(entry, args, start, end)

    def _plain_label(self, name: str, args: Args) -> Label:
        op = f"triton::{name}" if args.kernel_backend == "triton" else _operator_name(name)
        self.has_operators |= bool(op)
        moves = name.startswith((BACKWARD_NODE, MODULE, OPTIMIZER, BUCKET_COPY))
        label = self._labels[name] = Label(name, op, table.find(op) if op else None, moves_context=moves)
        return label

    def _variant(self, plain: Label, arguments: bytes, hierarchy: str = "") -> Label:
        key = plain.name, arguments, hierarchy
        label = self._labels.get(key)
        if label is None:
            moves = plain.moves_context or bool(hierarchy)
            label = self._labels[key] = Label(
                plain.name, plain.op, plain.rule, arguments, hierarchy, plain.collective, moves
            )
        return label

    def _join(self) -> list[Event]:
        """Gives each kernel to its operator, or else to its launch. Returns an event for each that has neither."""
        self._launches.pop(None, None)
        launches, operators = self._launches, self._operators_by_id()
        # Launches are numbered in order, and a GPU may still be busy with the warm-up when the recording begins.
        first_launch = min((each for each in launches if type(each) is int), default=0)
        by_launch: dict[object, Event] = {}
        strays = []
        for kernel in self.kernels:
            launch = kernel.launch = launches.get(kernel.correlation)
            # In a replay, the id is that of whichever operator ran last.
            event = None if kernel.is_replayed else operators.get(kernel.external_id)
            if event is None and launch is not None:
                if (event := by_launch.get(kernel.correlation)) is None:
                    event = by_launch[kernel.correlation] = Event(_LAUNCH, launch.start, launch.end)
                    self._threads[launch.thread].append(event)
            elif event is None:
                if type(kernel.correlation) is int and 0 <= kernel.correlation < first_launch:
                    continue
                strays.append(event := Event(_LAUNCH, kernel.start, kernel.start))
            kernel.issued = event.start if launch is None else launch.start
            _give(event, (kernel,))
        return strays

    def _operators_by_id(self) -> dict[object, Event | None]:
        """For the kernels' External ids. None where no operator has the id, or several."""
        ids = [kernel.external_id for kernel in self.kernels if kernel.external_id is not None]
        repeats = sum(kernel.external_id == kernel.correlation for kernel in self.kernels)
        # Some releases repeat the correlation as the External id, which then names an unrelated operator.
        if not ids or (self._launches and 2 * repeats > len(self.kernels)):
            return {}
        wanted, found = set(ids), dict[object, Event | None]()
        for events in self._threads.values():
            for event in events:
                if type(event.external_id) is int and event.external_id in wanted:
                    found[event.external_id] = None if event.external_id in found else event
        return found


def _operator_name(name: str) -> str:
    """The name that an event has in the rule table. Empty for an autograd node, a region and the like."""
    if _OPERATOR.fullmatch(name):
        return name
    if name.startswith("triton_"):
        return f"triton::{name}"
    return f"kernel::{name}" if _GENERATED_CPU_KERNEL.fullmatch(name) else ""


def _description(args: Args) -> Args:
    """Of a collective. The lists of inputs are left out, since each keeps its whole batch of text in memory."""
    names = ("collective", "elements_in", "elements_out", "dtype", "group_size", "group_name", "group_ranks")
    return Args(**{name: getattr(args, name) for name in names})


def _give(event: Event, kernels: Sequence[Kernel]) -> None:
    if event.kernels:
        event.kernels.extend(kernels)  # type: ignore[attr-defined]
    else:
        event.kernels = list(kernels)


def _nested(events: list[Event]) -> list[Event]:
    """Puts one thread's events inside one another, and returns the outermost."""
    # Of events that start together the longer comes first. One integer is a smaller key than a pair.
    events.sort(key=lambda event: (event.start << 64) - event.end)
    roots: list[Event] = []
    stack: list[Event] = []
    for event in events:
        # Rounded times can overlap a little, so the middle of an event decides where it belongs.
        middle = (event.start + event.end) >> 1
        while stack and middle >= stack[-1].end:
            stack.pop()
        if not stack:
            roots.append(event)
        elif event.label is _LAUNCH:
            _give(stack[-1], event.kernels)
        else:
            parent = stack[-1]
            if event.end > parent.end:
                event.end = parent.end
            if parent.children:
                parent.children.append(event)  # type: ignore[attr-defined]
            else:
                parent.children = [event]
            if len(stack) >= MAX_EVENT_DEPTH:
                raise InputError(
                    f"The trace's events are nested deeper than the limit of {MAX_EVENT_DEPTH} levels. "
                    "If it was merged or edited, use the file as torch.profiler wrote it."
                )
        if event.label is not _LAUNCH:
            stack.append(event)
    return roots
