"""Watches a model run. Other packages use these names, and import nothing from the files inside."""

from flopwatch.capture.describe import plain, spec_of
from flopwatch.capture.events import (
    BACKWARD,
    COMPILED_CODE,
    EAGER,
    KERNEL_LAUNCH,
    MODULE_CALL,
    NEW_SUBMODULE,
    OPTIMIZER_STEP,
    TO_LIST,
    TO_NUMPY,
    Event,
    Proceed,
)
from flopwatch.capture.interrupts import Scope, deliver_interrupt
from flopwatch.capture.inventory import Inventory
from flopwatch.capture.loading import LOADING
from flopwatch.capture.masks import is_reading_facts
from flopwatch.capture.observer import Observer
from flopwatch.capture.patches import PATCHES, Patch, replaced
from flopwatch.capture.recorder import attention_call, counted_as, is_counting, muted, run_counted
from flopwatch.capture.session import Options, Session
from flopwatch.capture.triton_launches import launches_withheld
from flopwatch.capture.weights import LogicalWeights, stored_beside

__all__ = [
    "BACKWARD",
    "COMPILED_CODE",
    "EAGER",
    "KERNEL_LAUNCH",
    "LOADING",
    "MODULE_CALL",
    "NEW_SUBMODULE",
    "OPTIMIZER_STEP",
    "PATCHES",
    "TO_LIST",
    "TO_NUMPY",
    "Event",
    "Inventory",
    "LogicalWeights",
    "Observer",
    "Options",
    "Patch",
    "Proceed",
    "Scope",
    "Session",
    "attention_call",
    "counted_as",
    "deliver_interrupt",
    "is_counting",
    "is_reading_facts",
    "launches_withheld",
    "muted",
    "plain",
    "replaced",
    "run_counted",
    "spec_of",
    "stored_beside",
]
