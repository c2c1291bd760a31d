"""Lists the reads of a tensor's values that run no operator on a CPU or on the meta device, and stall a GPU."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from flopwatch.capture import TO_LIST, TO_NUMPY, Observer, Proceed, Session
from flopwatch.report.call import Call, Cost
from flopwatch.report.records import NUMPY_READ, TOLIST_READ


class Reads(Observer):
    """Each gets a row that costs nothing. On a device, the copy to the host has a row already."""

    def __init__(self) -> None:
        self._is_reading = False

    def start(self, session: Session, undo: ExitStack) -> None:
        # The session is not kept: a cycle would keep the model alive after the count.
        for event, op in ((TO_LIST, TOLIST_READ), (TO_NUMPY, NUMPY_READ)):
            call = Call(op, facts={"declared": Cost()})
            undo.enter_context(event.listening(partial(self._read, session, call)))

    def _read(
        self, session: Session, call: Call, proceed: Proceed, tensor: Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_reading or not session.is_watching or session.is_muted:
            return proceed(tensor, *args, **kwargs)
        self._is_reading = True  # A function mode calls the method a second time.
        try:
            values = proceed(tensor, *args, **kwargs)
        finally:
            self._is_reading = False
        if tensor.is_cpu or tensor.is_meta:
            session.tally.add((session.place(), session.tally.index_of(call)))
        return values
