"""Recurrent networks over whole sequences."""

import math
import warnings
from typing import Any, ClassVar

from minitensor.base import devices, dtypes
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor
from minitensor.nn.modules.rnn_cells import MODES, Recurrent, State, plain_mode
from minitensor.ops.math.matmul import linear
from minitensor.ops.random import dropout
from minitensor.ops.tensor.creation import empty
from minitensor.ops.tensor.joining import cat, stack

# A budget's floor is the largest call, and the gates of a whole sequence are up to four times as large as its output.
# So they are made for a run of steps at a time, which is still long enough to be a fast product.
_MOST_RUNS, _LEAST_RUN = 8, 16


def _steps(x: Tensor) -> tuple[Tensor, ...]:
    """`x.unbind()`, by halves. A view's gradient is as large as what it views, so one cut would cost length squared."""
    half = len(x) // 2
    return x.unbind() if half < 3 else _steps(x[:half]) + _steps(x[half:])


class _Network(Recurrent):
    _defaults: ClassVar[dict[str, Any]] = {
        "proj_size": 0,
        "num_layers": 1,
        "bias": True,
        "batch_first": False,
        "dropout": 0,
        "bidirectional": False,
    }
    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        name = type(self).__name__
        if num_layers < 1:
            raise ValueError(f"{name}: num_layers must be positive, got {num_layers}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"{name}: dropout must be between 0 and 1, got {dropout}")
        if proj_size and (self.mode != "LSTM" or not 0 < proj_size < hidden_size):
            raise ValueError(
                f"{name}: proj_size={proj_size} needs an LSTM with a greater hidden_size, and to be positive"
            )
        if dropout and num_layers == 1:
            warnings.warn(f"{name}: dropout={dropout} acts between layers, and there is only one", stacklevel=2)
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        width = proj_size or hidden_size
        for layer in range(num_layers):
            for suffix in (suffixes := self._suffixes(layer)):
                self._add_weights(
                    suffix, width * len(suffixes) if layer else input_size, width, device=device, dtype=dtype
                )
                if proj_size:
                    projection = empty(proj_size, hidden_size, device=device, dtype=dtype)
                    self.register_parameter(f"weight_hr{suffix}", Parameter(projection))
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        """Of the names of a layer's parameters, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def flatten_parameters(self) -> None:
        """Does nothing. In PyTorch it lays the weights out for cuDNN."""

    def _sweep(self, x: Tensor, state: State, suffix: str) -> tuple[Tensor, State]:
        """One layer in one direction. The inputs' share of the gates is one product for each run of steps."""
        step, recurrence = MODES[self.mode][1], self._affine(f"hh{suffix}")
        direction, outputs = -1 if suffix.endswith("_reverse") else 1, []
        length = max(_LEAST_RUN, math.ceil(len(x) / _MOST_RUNS))
        for run in x.split(length)[::direction] if len(x) > length else [x]:
            for from_input in _steps(linear(run, *self._affine(f"ih{suffix}")))[::direction]:
                state = step(from_input, linear(state[0], *recurrence), state)
                if self.proj_size:
                    state = linear(state[0], getattr(self, f"weight_hr{suffix}")), state[1]
                outputs.append(state[0])
        return stack(outputs[::direction]), state

    def forward(self, input: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        is_batch = self._is_batch(input, 3)
        x = (input.transpose(0, 1) if self.batch_first else input) if is_batch else input.unsqueeze(1)
        if not len(x):
            raise RuntimeError(f"{type(self).__name__}: an input of shape {list(input.shape)} has no steps")
        sweeps = self.num_layers * len(self._suffixes(0))
        initial = self._initial(input, hx, (sweeps, x.shape[1])[: 1 + is_batch], self.proj_size or self.hidden_size)
        states = zip(*(part if is_batch else part.unsqueeze(1) for part in initial), strict=True)
        finals: list[State] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            outputs, ends = zip(
                *(self._sweep(x, next(states), suffix) for suffix in self._suffixes(layer)), strict=True
            )
            x = cat(outputs, 2) if self.bidirectional else outputs[0]
            finals += ends
        final = tuple(stack(parts) if is_batch else cat(parts) for parts in zip(*finals, strict=True))
        output = (x.transpose(0, 1) if self.batch_first else x) if is_batch else x.squeeze(1)
        return output, final if self.mode == "LSTM" else final[0]


class LSTM(_Network):
    """Long short-term memory, over [L, N, input_size], or [N, L, input_size] with `batch_first`, or [L, input_size].

    A call returns the last layer's `h` at every step, and the final `(h, c)`, each [layers * directions, N, size].
    It may be given the first `(h, c)`. With `proj_size`, `h` is projected to that size at each step.
    """

    mode = "LSTM"


class GRU(_Network):
    """Gated recurrent units. It is called as `LSTM` is, but its state is `h` alone."""

    mode = "GRU"


class RNN(_Network):
    """Elman's network, with a `nonlinearity` of "tanh" or "relu". It is called as `GRU` is."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        self.mode, self.nonlinearity = plain_mode("RNN", nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *args, **options)
