import numpy as np

from minitensor.ops.nn.recurrence import Weights, recur
from tests.ops.table.row import FLOATS, Input, N, Refusal, Row, ones

STEPS, FEATURES, HIDDEN = 3, 2, 3


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(a, b, h, c):
    admit, keep, fresh, show = np.split(a + b, 4, 1)
    c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(fresh)
    return sigmoid(show) * np.tanh(c), c


def gru(a, b, h):
    a, b = np.split(a, 3, 1), np.split(b, 3, 1)
    keep = sigmoid(a[1] + b[1])
    return ((1 - keep) * np.tanh(a[2] + sigmoid(a[0] + b[0]) * b[2]) + keep * h,)


CELLS = {
    "LSTM": (4, lstm),
    "GRU": (3, gru),
    "RNN_TANH": (1, lambda a, b, h: (np.tanh(a + b),)),
    "RNN_RELU": (1, lambda a, b, h: (np.maximum(a + b, 0),)),
}


def states_of(kind, x, state, weights, live=None, reverse=False):
    (ih, hh, ih_bias, hh_bias, projection), states = Weights(*weights), [state]
    for t in range(len(x))[:: -1 if reverse else 1]:
        shares = (
            x[t] @ ih.T + (0 if ih_bias is None else ih_bias),
            state[0] @ hh.T + (0 if hh_bias is None else hh_bias),
        )
        h, *c = CELLS[kind][1](*shares, *state)
        new = h if projection is None else h @ projection.T, *c
        state = new if live is None else [np.where(live[t, :, None], a, b) for a, b in zip(new, state, strict=True)]
        states.append(state)
    padded = [[np.pad(part, ((0, 0), (0, state[-1].shape[1] - part.shape[1]))) for part in state] for state in states]
    return np.stack(padded[:: -1 if reverse else 1], 1)


def recurrence(kind, *, biased=True, width=HIDDEN, ragged=False, reverse=False):
    rows, parts = CELLS[kind][0] * HIDDEN, 1 + (kind == "LSTM")
    shapes = [(STEPS, N, FEATURES), *[(N, width), (N, HIDDEN)][:parts], (rows, FEATURES), (rows, width)]
    shapes += [(rows,)] * 2 * biased + [(width, HIDDEN)] * (width != HIDDEN)
    inputs = [Input(shape, -1, 1) for shape in shapes] + [Input((STEPS, N), dtype="bool")] * ragged

    def arguments(x, *rest):
        return kind, x, rest[:parts], Weights(*rest[parts : len(shapes) - 1]), rest[-1] if ragged else None, reverse

    return Row(
        f"recurrence {kind.lower()}{'-ragged' * ragged}",
        lambda f, *tensors: recur(*arguments(*tensors)),
        lambda *arrays: states_of(*arguments(*arrays)),
        tuple(inputs),
        FLOATS,
        peer=False,
        slow=ragged or kind != "RNN_TANH",
    )


ROWS = [
    *map(recurrence, CELLS),
    recurrence("LSTM", width=2, ragged=True, reverse=True),
    recurrence("GRU", biased=False, ragged=True),
]

REFUSALS = [
    Refusal(
        lambda f: recur("GRU", ones(2, 1, 3), (ones(1, 2),), Weights(ones(6, 3), ones(6, 3))),
        RuntimeError,
        r"recurrence: weight_hh .*\[6, 2\].*\[6, 3\]",
    ),
    Refusal(
        lambda f: recur("GRU", ones(2, 1, 3), (ones(1, 2, dtype="float64"),), Weights(ones(6, 3), ones(6, 2))),
        RuntimeError,
        "recurrence: .*float32.*float64",
    ),
]
