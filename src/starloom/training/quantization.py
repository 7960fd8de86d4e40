"""Summing a gradient as 4-bit numbers, after Alistarh et al., "QSGD".

Each block is scaled by its largest entry, and rounded up or down at random so that the mean is right. The
chance comes from a number's own bits, so there is no state to keep. Unlike top-k, this moves every weight at
every step, which Adam needs.
"""

from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from starloom.jit import Array, inline, kernel
from starloom.training.communicator import Communicator
from starloom.training.tensors import tensor_buffer

#: A block is stored as a row of bytes that each hold two numbers, and then its scale.
_HALF = 128
_BLOCK, _ROW_BYTES = 2 * _HALF, _HALF + 4
_LEVELS, _ZERO = 7, 8
#: The inverse of a smaller scale could overflow.
_LEAST_PEAK = 1e-35


class NibbleSum:
    """Of one piece, the same on every worker. A block with a number that is not finite has none that is."""

    def __init__(self, team: Communicator, size: int) -> None:
        self._team, self._size = team, size
        # Fresh pages for each step would take longer than decoding does.
        self._total = tensor_buffer((-(-size // _BLOCK), _BLOCK))

    def start(self, gradient: Array, sender: Executor) -> Callable[[], Array]:
        """Gives what waits for the sum, which holds until the next. Only sending is the sender's work."""
        sent = sender.submit(self._send, _encoded(gradient))
        return lambda: _decoded(*sent.result(), self._total)[: self._size]

    def _send(self, rows: Array) -> tuple[Array, int]:
        team = self._team
        if team.size == 2:
            return np.concatenate(team.pair(rows)), 2
        # Each worker sums a share and rounds it again, so its traffic does not grow with the team.
        shares = [share for [share] in team.exchange([[a] for a in np.array_split(rows, team.size)])[0]]
        own = _decoded(np.concatenate(shares), team.size, self._total[: len(shares[0])])
        return team.join(_encoded(own)), 1


def _encoded(values: Array) -> Array:
    whole, rest = divmod(len(values), _BLOCK)
    rows = np.empty((whole + bool(rest), _ROW_BYTES), np.uint8)
    last = np.pad(values[whole * _BLOCK :], (0, -rest % _BLOCK))
    for part, target in ((values[: whole * _BLOCK], rows[:whole]), (last, rows[whole:])):
        blocks = part.reshape(-1, _BLOCK).view()
        blocks.flags.writeable = False  # as a tensor's are, so that the kernel has one signature
        _encode(blocks, blocks.view(np.uint32), target, target.view(np.float32))
    return rows


def _decoded(rows: Array, terms: int, total: Array) -> Array:
    """The sum of so many runs of rows."""
    rows = rows.reshape(terms, len(total), _ROW_BYTES).view()
    rows.flags.writeable = False
    _decode(rows, rows.view(np.float32), total)
    return total.reshape(-1)


@inline
def _rounded(scaled: np.float32, bits: np.uint32) -> np.int32:
    chance = np.float32(np.int32(np.uint32(bits * np.uint32(0x9E3779B1)) >> np.uint32(16))) * np.float32(
        2**-16
    )
    return np.int32(scaled + np.float32(_ZERO) + chance)


@kernel
def _encode(blocks: Array, bits: Array, rows: Array, floats: Array) -> None:
    for b in range(len(blocks)):
        peak = np.uint32(0)
        for i in range(_BLOCK):  # sizes are in the order of their bits, with NaN the largest
            peak = max(peak, np.uint32(bits[b, i] & np.uint32(0x7FFFFFFF)))
        size = np.uint32(peak).view(np.float32)
        floats[b, _HALF // 4] = size / np.float32(_LEVELS)
        inverse = np.float32(_LEVELS) / size if size > _LEAST_PEAK else np.float32(0)
        for i in range(_HALF):
            low = _rounded(blocks[b, i] * inverse, bits[b, i])
            high = _rounded(blocks[b, _HALF + i] * inverse, bits[b, _HALF + i])
            rows[b, i] = low | high << 4


@kernel
def _decode(rows: Array, floats: Array, total: Array) -> None:
    for b in range(len(total)):
        total[b] = 0
        for term in range(len(rows)):
            scale = floats[term, b, _HALF // 4]
            for i in range(_HALF):
                total[b, i] += np.float32(np.int8((rows[term, b, i] & 15) - _ZERO)) * scale
            for i in range(_HALF):
                total[b, _HALF + i] += np.float32(np.int8((rows[term, b, i] >> 4) - _ZERO)) * scale
