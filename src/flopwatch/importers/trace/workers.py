"""Reads traces side by side, in processes of their own.

A worker is a fresh interpreter. `multiprocessing` would run an unguarded script again, or else fork a process that has
threads. The user's rules cannot travel to it, so it sends their calls back to be priced.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple

from flopwatch.errors import InputError
from flopwatch.importers.trace import TraceReader
from flopwatch.importers.trace.collectives import CollectiveCall
from flopwatch.importers.trace.folders import unpacked_bytes
from flopwatch.progress import Progress
from flopwatch.report.call import Call, CannotPriceError, Part
from flopwatch.report.report import Report
from flopwatch.rules import table

# Less than this is read before a worker has started.
_WORTH_WORKERS_BYTES = 16 * 10**6
_WORKER_BYTES = 60 * 10**6
_MEMORY_PER_TRACE_BYTE = 2
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class ReadTrace(NamedTuple):
    file: str
    report: Report
    rank: int | None
    world_size: int | None
    calls: list[CollectiveCall]
    host_seconds: float
    loading_seconds: float


class _Ended(NamedTuple):
    """A worker's last word, said for it."""

    was_ready: bool


def read_all(files: Sequence[str], step: int | None, max_gb: float) -> dict[str, ReadTrace | InputError]:
    """By file, its trace or why it cannot be read."""
    sizes = {file: unpacked_bytes(file) for file in files}
    results: dict[str, ReadTrace | InputError] = {}
    with Progress() as progress:
        progress.update("Reading traces", 0, len(files))
        if (count := worker_count(list(sizes.values()), _cores(), _free_bytes())) > 1:
            largest_first = sorted(files, key=lambda file: -sizes[file])
            with closing(_in_workers(largest_first, count, step, max_gb)) as finished:
                for result in finished:
                    results.update(result)
                    progress.update("Reading traces", len(results), len(files))
        # These are all of them where no process can be started.
        for file in [file for file in files if file not in results]:
            results[file] = _read(file, step, max_gb)
            progress.update("Reading traces", len(results), len(files))
    return {file: results[file] for file in files}


def worker_count(sizes: Sequence[float], cores: int, free_bytes: float) -> int:
    """As many as can read the largest files at once in half of the free memory."""
    if sum(sizes) < _WORTH_WORKERS_BYTES:
        return 1
    count, room = 0, free_bytes / 2
    for size in sorted(sizes, reverse=True)[:cores]:
        room -= _WORKER_BYTES + _MEMORY_PER_TRACE_BYTE * size
        count += room >= 0
    return max(count, 1)


def _read(file: str, step: int | None, max_gb: float) -> ReadTrace | InputError:
    try:
        reader = TraceReader(file, step, max_gb, None, quiet=True)
    except InputError as error:
        return InputError(str(error))  # Without the traceback, whose frames hold the events.
    times = reader.host_seconds, reader.loading_seconds
    return ReadTrace(file, reader.report, reader.rank, reader.world_size, reader.collective_calls, *times)


def _in_workers(
    files: Sequence[str], count: int, step: int | None, max_gb: float
) -> Generator[dict[str, ReadTrace | InputError], None, None]:
    """Yields each result, and an empty one now and then. Files that no worker could take are left out."""
    inbox: SimpleQueue[tuple[_Worker, Any]] = SimpleQueue()
    waiting = deque(files)
    busy: dict[_Worker, str] = {}
    rules = [(entry.op, entry.arguments) for entry in table.users_rules()]

    with ExitStack() as workers:

        def give_work(worker: _Worker | None) -> None:
            if not waiting:
                return
            if worker is None:
                try:
                    worker = workers.enter_context(closing(_Worker(inbox)))
                except OSError:
                    return
                worker.send(rules)
            busy[worker] = waiting.popleft()
            worker.send((busy[worker], step, max_gb))

        for _ in range(count):
            give_work(None)
        while busy:
            try:
                worker, message = inbox.get(timeout=0.5)
            except Empty:
                yield {}
                continue
            if isinstance(message, Call):
                worker.send(table.parts_or_reason(message))
            elif not isinstance(message, _Ended):
                file = busy.pop(worker)
                give_work(worker)
                if message is not None:
                    yield {file: message}
            elif (file := busy.pop(worker, "")) and message.was_ready:
                give_work(None)
                cure = "The machine may be out of memory. Read this file alone."
                yield {file: InputError(f"The process that read {file} was ended. {cure}")}


class _Worker:
    def __init__(self, inbox: SimpleQueue[tuple[_Worker, Any]]) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise OSError("There is no interpreter to start.")
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Ctrl-C reaches it too, and must print nothing.
        )
        self._listener = threading.Thread(target=self._listen, args=(inbox,), daemon=True)
        self._listener.start()

    def send(self, message: object) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):  # It has ended, which the listener will say.
            _send(message, self._process.stdin)

    def close(self) -> None:
        with suppress(OSError), self._process:
            self._process.kill()
            self._listener.join()

    def _listen(self, inbox: SimpleQueue[tuple[_Worker, Any]]) -> None:
        output, was_ready = self._process.stdout, False
        assert output is not None
        try:
            # A site's own start-up code may print.
            was_ready = any(line.rstrip().endswith(_START.encode()) for line in output)
            while True:
                inbox.put((self, pickle.load(output)))
        except Exception:
            inbox.put((self, _Ended(was_ready)))


def serve() -> None:
    """A worker's life: it learns which operators have a user's rule, then reads files until it is ended."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    print(_START, flush=True)
    sys.stdout = sys.stderr

    def ask(call: Call) -> list[Part]:
        _send(call, answers)
        answer: list[Part] | str = pickle.load(requests)
        if isinstance(answer, str):
            raise CannotPriceError(answer)
        return answer

    for op, arguments in pickle.load(requests):
        table.rule(op, arguments=arguments)(ask)
    while True:
        request = pickle.load(requests)
        try:
            _send(_read(*request), answers)
        except MemoryError:
            raise
        except Exception:  # A fault of flopwatch's. The caller reads the file again, and so gets the traceback.
            _send(None, answers)


def _send(message: object, stream: IO[bytes]) -> None:
    stream.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    stream.flush()


def _cores() -> int:
    """Those that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container's share, where it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def _free_bytes() -> float:
    free = 8e9  # Where the system does not say.
    with suppress(OSError, ValueError, AttributeError):
        free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2
    with suppress(OSError, ValueError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return free
