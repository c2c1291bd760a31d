"""The numbers of GPUs that a search tries. Needs no torch."""

from __future__ import annotations

import math
from collections.abc import Callable

from flopwatch.hardware.cluster import MOST_GPUS

_MOST_SIZES = 40


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def fewest_gpus(gpus: int, per_node: int, has_room: Callable[[int], bool], unit: int = 1) -> int | None:
    """More than `gpus`, a multiple of `unit`, and whole nodes past one.

    Sizes that divide badly may fail, so each is tried in its turn. Where there are too many, only the rounder ones are.
    """
    step = math.lcm(per_node, unit)
    starts = {step, math.lcm(step, gpus)}  # The user's own size may be what divides the batch.
    doubled = sorted({start << power for start in starts for power in range(MOST_GPUS.bit_length())})
    enough = next((each for each in doubled if gpus < each <= MOST_GPUS and has_room(each)), None)
    if enough is None:
        return None
    sizes = [each for each in range(unit, enough, unit) if each > gpus and (each < per_node or each % step == 0)]
    if len(sizes) > _MOST_SIZES:
        sizes = [each for each in sizes if 2 * each > enough]
    while len(sizes) > _MOST_SIZES:
        step *= 2
        sizes = [each for each in sizes if each % step == 0]
    return next(filter(has_room, sizes), enough)
