"""The arithmetic of one step of each recurrent network, forward and backward.

It is written once for a kernel's expressions and for tensors: `maths` has the few functions that the two spell apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Values = Sequence[Any]


class Maths(NamedTuple):
    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    where: Callable[[Any, Any, Any], Any]


class Slopes(NamedTuple):
    """The gradients that one step passes back."""

    from_input: Values  # for each gate
    from_hidden: Values
    state: Values  # for each part of the state before, apart from what reaches it through the gates; or None


class Cell(NamedTuple):
    """`forward(maths, from_input, from_hidden, before)` gives the next state, and the values to keep.

    `backward(maths, gradients, kept, before, after)` gives the `Slopes`.
    """

    gates: int
    parts: int  # of its state: h, and for an LSTM c
    kept: int
    forward: Callable[[Maths, Values, Values, Values], tuple[Values, Values]]
    backward: Callable[[Maths, Values, Values, Values, Values], Slopes]
    adds_shares: bool = True  # whether a gate sees only the sum of its two shares, which then have one gradient


def _lstm(maths: Maths, from_input: Values, from_hidden: Values, before: Values) -> tuple[Values, Values]:
    admit, keep, fresh, show = (a + b for a, b in zip(from_input, from_hidden, strict=True))
    admit, keep, fresh, show = maths.sigmoid(admit), maths.sigmoid(keep), maths.tanh(fresh), maths.sigmoid(show)
    cell = keep * before[1] + admit * fresh
    return (show * maths.tanh(cell), cell), (admit, keep, fresh, show)


def _lstm_slopes(maths: Maths, gradients: Values, kept: Values, before: Values, after: Values) -> Slopes:
    (dh, dc), (admit, keep, fresh, show), squashed = gradients, kept, maths.tanh(after[1])
    dc = dc + dh * show * (1 - squashed * squashed)
    gates = (
        dc * fresh * (admit * (1 - admit)),
        dc * before[1] * (keep * (1 - keep)),
        dc * admit * (1 - fresh * fresh),
        dh * squashed * (show * (1 - show)),
    )
    return Slopes(gates, gates, (None, dc * keep))


def _gru(maths: Maths, from_input: Values, from_hidden: Values, before: Values) -> tuple[Values, Values]:
    reset, keep = (maths.sigmoid(from_input[gate] + from_hidden[gate]) for gate in range(2))
    fresh = maths.tanh(from_input[2] + reset * from_hidden[2])
    return (fresh + keep * (before[0] - fresh),), (reset, keep, fresh, from_hidden[2])


def _gru_slopes(maths: Maths, gradients: Values, kept: Values, before: Values, after: Values) -> Slopes:
    (dh,), (reset, keep, fresh, recalled) = gradients, kept
    dfresh = dh * (1 - keep) * (1 - fresh * fresh)
    shared = dfresh * recalled * (reset * (1 - reset)), dh * (before[0] - fresh) * (keep * (1 - keep))
    return Slopes((*shared, dfresh), (*shared, dfresh * reset), (dh * keep,))


def _elman(function: Callable[[Maths, Any], Any], slope: Callable[[Maths, Any, Any], Any]) -> Cell:
    def forward(maths: Maths, from_input: Values, from_hidden: Values, before: Values) -> tuple[Values, Values]:
        return (function(maths, from_input[0] + from_hidden[0]),), ()

    def backward(maths: Maths, gradients: Values, kept: Values, before: Values, after: Values) -> Slopes:
        gates = (slope(maths, gradients[0], after[0]),)
        return Slopes(gates, gates, (None,))

    return Cell(1, 1, 0, forward, backward)


CELLS = {
    "LSTM": Cell(4, 2, 4, _lstm, _lstm_slopes),
    "GRU": Cell(3, 1, 4, _gru, _gru_slopes, adds_shares=False),
    "RNN_TANH": _elman(lambda maths, x: maths.tanh(x), lambda maths, dh, h: dh * (1 - h * h)),
    "RNN_RELU": _elman(lambda maths, x: maths.where(x < 0, 0, x), lambda maths, dh, h: maths.where(h <= 0, 0, dh)),
}
