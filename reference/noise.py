"""Random numbers that are the same bits on every device and under every torch version.

Each number is a hash of the seed, a label and the element's own indices, so an element keeps its
value when a case shrinks around it. Only integer arithmetic and single float64 additions and
multiplications are used: torch's generators, and functions such as log and cos, differ between
devices. Stored cases depend on every constant here.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = Sequence[int]


def _word(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little", signed=True)


AXIS_STEPS = [_word(f"axis {axis}") | 1 for axis in range(4)]
# The output function of SplitMix64 (Steele, Lea and Flood), with its multipliers as int64.
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
NORMAL_SPREAD = math.sqrt(3) / 65536
_PIECE = 2**15  # numbers that a CPU works on at once, so that they stay in its cache
_PAIRS = 0x0000FFFF0000FFFF  # the first and third of four numbers of 16 bits


def _shifted(state: Tensor, bits: int) -> Tensor:
    return (state >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _mixed(state: Tensor) -> Tensor:
    for bits, multiplier in ROUNDS:
        state.bitwise_xor_(_shifted(state, bits)).mul_(multiplier)
    return state.bitwise_xor_(_shifted(state, 31))


def _as_normal(state: Tensor) -> Tensor:
    pairs = (state >> 16).bitwise_and_(_PAIRS).add_(state.bitwise_and_(_PAIRS))
    total = pairs.mul_(2**32 + 1).bitwise_right_shift_(32)  # the two halves, added
    return total.sub_(2 * 0xFFFF).double().mul_(NORMAL_SPREAD)


class Noise:
    """Independent streams for one seed. Shapes have up to four axes."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device
        self._known_steps: dict[tuple[int, int], Tensor] = {}

    def positions(self, length: int) -> Tensor:
        return torch.arange(length, device=self.device)

    def _steps(self, axis: int, length: int) -> Tensor:
        if (axis, length) not in self._known_steps:
            self._known_steps[axis, length] = self.positions(length).mul_(AXIS_STEPS[axis])
        return self._known_steps[axis, length]

    def pick(self, label: str, count: int) -> int:
        """Return one number below `count`."""
        return self.start(label) % count

    def start(self, label: str) -> int:
        """Return the 64 bits from which a label's stream starts, as a signed number."""
        return _word(f"{self.seed} {label}")

    def bits(self, label: str, shape: Shape) -> Tensor:
        return _mixed(self._counters(label, shape))

    def _counters(self, label: str, shape: Shape) -> Tensor:
        state = self._steps(0, shape[0]) + self.start(label)
        for axis, length in enumerate(shape[1:], 1):
            state = state[..., None] + self._steps(axis, length)
        return state

    def integers(self, label: str, shape: Shape) -> Tensor:
        """Return int64 in [0, 2^53)."""
        return _shifted(self.bits(label, shape), 11)

    def uniform(self, label: str, shape: Shape) -> Tensor:
        """Return float64 in [0, 1)."""
        return self.integers(label, shape).double() * 2.0**-53

    def chance(self, label: str, shape: Shape, probability: float) -> Tensor:
        return self.integers(label, shape) < int(probability * 2**53)

    def signs(self, label: str, shape: Shape) -> Tensor:
        return self.chance(label, shape, 0.5).double() * 2 - 1

    def normal(self, label: str, shape: Shape) -> Tensor:
        """Return float64 of mean 0 and variance 1: a sum of four uniform numbers, within +-3.47."""
        state = self._counters(label, shape)
        values = state.view(torch.float64)
        piece = _PIECE if state.is_cpu else max(state.numel(), 1)
        for some in state.view(-1).split(piece):
            some.view(torch.float64).copy_(_as_normal(_mixed(some)))
        return values

    def permutation(self, label: str, count: int) -> Tensor:
        return self.bits(label, (count,)).argsort(stable=True)
