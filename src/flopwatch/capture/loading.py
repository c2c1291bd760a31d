"""The event of waiting for a batch: in a DataLoader, in the trainers' wrappers of one, or in a function like one."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from torch.compiler import is_dynamo_compiling

from flopwatch.capture.events import Proceed
from flopwatch.capture.patches import Patch
from flopwatch.torch_internals.compiler import is_in_compiled_function, unseen_by_compiler
from flopwatch.torch_internals.loaders import NEXT_BATCH, Workers, workers_of

Listener = Callable[[Callable[[], Any]], Any]
"""It gets `proceed`, and returns `proceed()`."""

_CALLS = (
    ("torch.utils.data", "DataLoader.__iter__"),
    NEXT_BATCH,
    ("lightning.pytorch.loops.fetchers", "_PrefetchDataFetcher.__next__"),
    ("pytorch_lightning.loops.fetchers", "_PrefetchDataFetcher.__next__"),
)
_GENERATORS = (
    ("accelerate.data_loader", "DataLoaderShard.__iter__"),
    ("accelerate.data_loader", "DataLoaderDispatcher.__iter__"),
)


class _ThisThread(threading.local):
    is_waiting = False
    """A worker is forked during a wait, and so never tells of any."""
    workers = Workers()

    def __init__(self) -> None:
        self.listeners: list[Listener] = []


class _Loading:
    """A listener hears its own thread only, since a prefetching thread holds no step up. Nested waits are one."""

    def __init__(self) -> None:
        self._thread = _ThisThread()
        replacing = partial(
            Patch.replacing,
            during="Anything timed, and from a Monitor's first step until it is dropped",
            why="The time spent waiting for a batch.",
            is_optional=True,
        )
        self._patches = [replacing(*name, self.told) for name in _CALLS]
        self._patches += [replacing(*name, self._told_of_each_item) for name in _GENERATORS]

    @property
    def is_waiting(self) -> bool:
        return self._thread.is_waiting

    @property
    def workers(self) -> Workers:
        """Those of this thread's latest wait."""
        return self._thread.workers

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """A library that is imported later is heard through the DataLoaders that it wraps."""
        listeners = self._thread.listeners
        with ExitStack() as undo:
            for patch in self._patches:
                if sys.modules.get(patch.module) is not None:
                    undo.enter_context(patch)
            listeners.append(listener)
            undo.callback(listeners.remove, listener)
            yield

    def told(self, plain: Proceed) -> Proceed:
        """The function, with each of its calls as a wait."""

        @wraps(plain)
        @unseen_by_compiler
        def loading(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or is_in_compiled_function():
                return plain(*args, **kwargs)
            return self._wait(partial(plain, *args, **kwargs), args[0] if args else None)

        return loading

    def _told_of_each_item(self, plain: Proceed) -> Proceed:
        @wraps(plain)
        def loading(loader: object) -> Iterator[Any]:
            items: Generator[Any] = plain(loader)
            end, fetch = object(), self.told(next)
            try:
                while (item := fetch(items, end)) is not end:
                    yield item
            finally:
                items.close()

        return loading

    def _wait(self, proceed: Callable[[], Any], source: object) -> Any:
        thread = self._thread
        thread.workers = max(workers_of(source), thread.workers) if thread.is_waiting else workers_of(source)
        if thread.is_waiting or not thread.listeners:
            return proceed()
        for listener in reversed(thread.listeners):
            proceed = partial(listener, proceed)
        thread.is_waiting = True
        try:
            return proceed()
        finally:
            thread.is_waiting = False


LOADING = _Loading()
