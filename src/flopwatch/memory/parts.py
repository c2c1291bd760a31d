"""Tells what an operator's results are for: logits, a weight's copy, an activation or a temporary."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter

from flopwatch.memory.blocks import Block
from flopwatch.report.call import Phase
from flopwatch.report.records import Part

PART_OF_PHASE: dict[Phase, Part] = {
    "forward": "activations",
    "recompute": "activations",
    "backward": "backward_temporaries",
    "optimizer": "optimizer_temporaries",
}

_LOSSES = frozenset(
    f"aten::{name}"
    for name in ("_log_softmax", "nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy_with_logits")
)
_PRODUCTS = frozenset(
    f"aten::{name}"
    for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_scaled_mm", "convolution", "convolution_backward")
)
_RECENT_PRODUCTS = 4
_LONGEST_LINE = 32
_SIZE = attrgetter("size")


class Parts:
    """Logits are a product's result that a cross-entropy takes, or a pass's last if it is as wide as the vocabulary.

    So is all that is made from them, forward and backward, up to the next product.
    """

    def __init__(self, relabel: Callable[[Block, Part], None]) -> None:
        self._relabel = relabel
        self._products = 0
        self._lines: dict[int, list[Block]] = {}
        """For each recent product: its result, and what was made from that."""
        self._vocabulary = 0
        self._last_is_head = False
        self._logits_numel = 0
        self._met_loss = self._met_backward = False

    @property
    def lacks_loss(self) -> bool:
        """The run differentiates logits, and takes no cross-entropy."""
        return bool(self._logits_numel) and self._met_backward and not self._met_loss

    def follow(self, op: str, phase: Phase, given: Sequence[Block], made: Sequence[Block]) -> None:
        """`made` have the part of their phase, and are given a better one where there is one."""
        if phase != "forward" or op == "aten::embedding":
            self.end_pass()
        if not given or phase == "optimizer":
            return
        is_forward = phase != "backward"
        source = max(given, key=_SIZE)
        self._met_backward |= not is_forward
        if op in _LOSSES and is_forward:
            self._met_loss = True
            self._name_logits(given[0])
            self._name_logits(*made)
        elif source.part in ("parameters", "weight_copies") and (op == "aten::_to_copy" or "dequant" in op):
            for block in made:
                self._relabel(block, "weight_copies")
        elif op == "aten::embedding":
            self._vocabulary = max([self._vocabulary, *given[0].shape[:1]])
        elif op in _PRODUCTS or (not op.startswith("aten::") and any(map(_is_matrix_of_weights, given))):
            if is_forward:
                self._start_line(made[0], phase)
        elif source.part == "logits":
            for block in made:  # The gradient of a loss, which is one number, also goes to its other terms.
                if block.numel <= 2 * source.numel or block.numel == self._logits_numel:
                    self._relabel(block, "logits")
        elif is_forward and (line := self._lines.get(source.product)) and len(line) < _LONGEST_LINE:
            made[0].product = source.product
            line.append(made[0])

    def end_pass(self) -> None:
        if self._last_is_head:
            self._last_is_head = False
            self._name_logits(self._lines[self._products][0])

    def _start_line(self, result: Block, phase: Phase) -> None:
        self._products = result.product = self._products + 1
        self._lines[self._products] = [result]
        self._lines.pop(self._products - _RECENT_PRODUCTS, None)
        self._last_is_head = phase == "forward" and result.shape[-1:] == (self._vocabulary,)

    def _name_logits(self, *blocks: Block) -> None:
        for block in blocks:
            for each in self._lines.get(block.product, [block]):
                if each.part == "activations":
                    self._relabel(each, "logits")
                    self._logits_numel = max(self._logits_numel, each.numel)


def _is_matrix_of_weights(block: Block) -> bool:
    return block.part == "parameters" and len(block.shape) > 1
