"""Marks what tensor parallelism splits in a recorded step, and where ranks exchange tensors. Needs no torch.

The model's own plan says which layers are split by columns and which by rows. Where it says nothing of a block, that
follows from the flow of data: a layer that reads a whole tensor is split by columns, and one that reads a split tensor
by rows. All else is split if its input is.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from flopwatch.planning.forecasts.work import (
    Access,
    Exchange,
    Kernel,
    Style,
    Unit,
    Value,
    Weight,
    Work,
    listed_experts,
    weights_of,
)
from flopwatch.report import paths

_LOOKUPS = ("aten::embedding", "aten::embedding_dense_backward")
_FLOAT, _COUNT = 4, 8
"""Their bytes."""


def split(work: Work, plan: Mapping[str, str], as_planned: bool) -> str:
    """Returns why the model cannot be split, if it cannot.

    `as_planned` follows the plan to the letter, as Transformers does. Otherwise, as in Megatron and torchtitan, the
    vocabulary is split too, no output is gathered, and layers that share an input share its collective.
    """
    patterns = [(re.compile(re.escape(key).replace(r"\*", r"[^.]+")), style) for key, style in plan.items()]
    for unit in work.units:
        styles = _planned(unit, patterns)
        is_block = work.is_block(unit)
        if not is_block and not as_planned:
            styles |= _of_vocabulary(work)
        is_derived = is_block and not any("wise" in style for style in styles.values())
        splitter = _Splitter(unit, work, styles, as_planned, is_derived)
        splitter.run()
        if is_block and any(each.value.is_split and each.value.leaves for each in _written(unit.forward)):
            return f"its plan does not cover {unit.path}, whose layers form no pairs of a wide and a narrow one"
        _exchange_experts(unit, work.experts)
    if not as_planned:
        _exchange_loss(work)
    has_split = any(weight.is_split for unit in work.blocks for weight in unit.weights)
    return "" if has_split else "it has no repeated blocks with linear layers"


def _planned(unit: Unit, patterns: list[tuple[re.Pattern[str], str]]) -> dict[str, str]:
    """By the path of a layer. What is inside one, such as an adapter, goes with it."""
    modules = {kernel.module for kernel in unit.forward if _weight_of(kernel)}  # A tied weight has only one name.
    layers = {path for module in modules for path in paths.lineage(module)}
    return {path: style for path in layers for pattern, style in patterns if pattern.fullmatch(path)}


def _of_vocabulary(work: Work) -> dict[str, str]:
    """The largest table that is looked up, and a layer after the blocks that is as large."""
    tables = [_weight_of(each) for each in work.first.forward if each.op in _LOOKUPS]
    if not (table := max(filter(None, tables), key=lambda weight: weight.numel, default=None)):
        return {}
    products = [each for each in work.last.forward if each.kind == "product"]
    heads = [each for each in products if (weight := _weight_of(each)) and table.shape[0] in weight.shape]
    return {table.module: "embedding_rowwise"} | {each.module: "colwise" for each in heads}


def _weight_of(kernel: Kernel) -> Weight | None:
    return max(weights_of(kernel), key=lambda weight: weight.numel, default=None)


def _written(kernels: Iterable[Kernel]) -> list[Access]:
    return [access for kernel in kernels for access in kernel.writes]


def _largest_growing(accesses: Iterable[Access]) -> Access | None:
    return max((each for each in accesses if each.value.grows), key=lambda access: access.bytes, default=None)


class _Splitter:
    def __init__(self, unit: Unit, work: Work, styles: dict[str, str], as_planned: bool, is_derived: bool) -> None:
        self._unit, self._work, self._styles = unit, work, styles
        self._as_planned, self._is_derived = as_planned, is_derived
        self._chosen: dict[Weight, Style] = {}
        self._of_module: dict[str, Style] = {}
        self._first_reader: dict[Value, str] = {}
        self._followers: set[str] = set()
        """The layers whose input an earlier one has exchanged."""

    def run(self) -> None:
        for kernel in self._unit.forward:
            self._follow(kernel, is_forward=True)
        for weight in self._unit.weights:
            is_bias = len(weight.shape) == 1 + (weight.is_expert and self._is_stacked)
            weight.is_split |= is_bias and self._of_module.get(weight.module) == "columns"
        for kernel in self._unit.backward:
            self._follow(kernel, is_forward=bool(kernel.repeated_macs) and kernel.kind == "product")
        for kernel in (*self._unit.forward, *self._unit.backward):
            for value, _ in (*kernel.reads, *kernel.writes):
                if value.weight is not None:
                    value.is_split = value.weight.is_split

    @property
    def _is_stacked(self) -> bool:
        return any(len(weight.shape) == 3 for weight in self._unit.weights if weight.is_expert)

    def _follow(self, kernel: Kernel, is_forward: bool) -> None:
        reads_split = any(each.value.is_split and each.value.grows for each in kernel.reads)
        style = self._style_of(kernel, is_forward, reads_split)
        kernel.is_split = reads_split or bool(style)
        # Such as the sum of a tied weight's two gradients.
        is_of_weight = not is_forward and not any(each.value.grows for each in (*kernel.reads, *kernel.writes))
        is_of_split_weight = is_of_weight and any(each.value.is_split for each in kernel.reads)
        for access in kernel.writes:
            access.value.is_split |= kernel.is_split or is_of_split_weight
        if not style:
            return
        result, given = _largest_growing(kernel.writes), _largest_growing(kernel.reads)
        gathers = self._as_planned and re.search("gather|split_input|_rep", self._named_style(kernel))
        if result is None:  # The weight's gradient.
            if kernel.op in _LOOKUPS and given is not None:
                kernel.exchanges = (Exchange("tensor", "gather", given.bytes),)
            elif style == "columns" and not kernel.is_expert and self._leads(kernel, False, style, None):
                inputs = [each for each in kernel.reads if each.value.is_gathered and not each.value.is_split]
                kernel.exchanges = tuple(Exchange("tensor", "gather-again", each.bytes) for each in inputs[:1])
            return
        is_leader = self._leads(kernel, is_forward, style, given)
        if (style == "columns") == is_forward:  # From a whole tensor to a split one.
            result.value.is_split = not gathers
            if given is not None:
                given.value.is_gathered = True
                given.value.stays_whole |= kernel.is_expert
                exchanges = [Exchange("tensor", "gather", self._exchanged(kernel, given))] * is_leader
                exchanges += [Exchange("tensor", "gather-output", result.bytes)] * bool(gathers and is_leader)
                kernel.exchanges = tuple(exchanges)
        else:
            result.value.is_split = False
            if is_leader:
                kernel.exchanges = (Exchange("tensor", "reduce", self._exchanged(kernel, result)),)

    def _exchanged(self, kernel: Kernel, access: Access) -> int:
        """Experts exchange their tokens before these are copied for each choice, and after they are added up."""
        return self._unit.stream.bytes if kernel.is_expert and self._unit.stream else access.bytes

    def _leads(self, kernel: Kernel, is_forward: bool, style: Style, given: Access | None) -> bool:
        if "lora_" in kernel.module:
            return False
        if kernel.is_expert and not self._is_stacked and ".experts.0." not in f".{kernel.module}":
            return False
        may_share = style == "columns" and is_forward and not self._as_planned
        if may_share and given and self._first_reader.setdefault(given.value, kernel.module) != kernel.module:
            self._followers.add(kernel.module)
        return style == "rows" or kernel.module not in self._followers

    def _named_style(self, kernel: Kernel) -> str:
        return next((self._styles[path] for path in paths.lineage(kernel.module) if path in self._styles), "")

    def _style_of(self, kernel: Kernel, is_forward: bool, reads_split: bool) -> Style:
        if kernel.kind != "product" and kernel.op not in _LOOKUPS:
            return ""
        if (weight := _weight_of(kernel)) is None:
            # The gradient of a weight reads none, and writes nothing that grows.
            is_gradient = not is_forward and _largest_growing(kernel.writes) is None
            return self._of_module.get(kernel.module, "") if is_gradient else ""
        if weight not in self._chosen:
            style = self._chosen[weight] = self._choose(kernel, weight, reads_split)
            weight.is_split |= bool(style)
            self._of_module.setdefault(kernel.module, style)
            if style and kernel.columns in weight.shape and "lora_" not in kernel.module:
                inputs = weight.shape[-1] * weight.shape[-2] // kernel.columns
                weight.split_width = kernel.columns if style == "columns" else inputs
        return self._chosen[weight]

    def _choose(self, kernel: Kernel, weight: Weight, reads_split: bool) -> Style:
        named = self._named_style(kernel)
        if "wise" in named and not weight.is_expert:
            return "columns" if "colwise" in named and kernel.op not in _LOOKUPS else "rows"
        if "lora_" in kernel.module:
            return self._of_module.get(f"{kernel.module.partition('.lora_')[0]}.base_layer", "")
        is_router = not weight.is_expert and self._work.experts in weight.shape
        if kernel.op in _LOOKUPS or kernel.op.startswith("aten::conv") or is_router:
            return ""
        is_in_block = paths.is_within(kernel.module, self._unit.path)  # A projector may follow a tower's last one.
        is_split = (self._is_derived and is_in_block) or (weight.is_expert and (not self._as_planned or bool(named)))
        return "rows" if reads_split else "columns" if is_split else ""


def _exchange_loss(work: Work) -> None:
    """A cross-entropy of split logits adds up three floats for each token: a maximum, a sum, and the label's logit."""
    head = next((each for each in work.last.forward if each.kind == "product" and each.is_split), None)
    has_loss = any("log_softmax" in each.op and each.is_split for each in work.last.forward)
    if head is not None and has_loss and work.tokens and work.last.backward:
        head.exchanges += (Exchange("tensor", "sum", _FLOAT * work.tokens * work.batch),) * 3


def _exchange_experts(unit: Unit, experts: int) -> None:
    """Tokens go to their experts before the first product, and come back after the last. So do their gradients."""
    for kernels in (unit.forward, unit.backward):
        products = [each for each in kernels if each.is_expert and each.kind == "product"]
        products = [each for each in products if _largest_growing(each.writes) and _weight_of(each)]
        if not products or (sent := _largest_growing(products[0].reads)) is None:
            continue
        members = listed_experts(each.module for each in products)
        exchange = Exchange("expert", "all-to-all", sent.bytes * max(members, 1))
        for kernel in products:
            kernel.exchanges = tuple(each._replace(routed_bytes=exchange.bytes) for each in kernel.exchanges)
        for kernel in (products[0], products[-1]):
            kernel.exchanges += (exchange,)
        if kernels is unit.forward and unit.backward:  # Ranks first tell each other how many tokens each expert gets.
            products[0].exchanges += (Exchange("expert", "all-to-all", _COUNT * experts),)
