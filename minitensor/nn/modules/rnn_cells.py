"""One step of each recurrent network, as a layer."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from minitensor.base import devices, dtypes
from minitensor.core.parameter import Parameter
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.module.module import Module
from minitensor.nn import init
from minitensor.ops.nn.recurrence import State, Weights, recur
from minitensor.ops.nn.recurrent_cells import CELLS
from minitensor.ops.tensor.creation import empty


def plain_mode(layer: str, nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"{layer}: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


class Recurrent(Module):
    """What cells and whole networks share: their weights, and the checks of their inputs."""

    _defaults: ClassVar[dict[str, Any]]  # of the options that are printed if they differ

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        if input_size < 0 or hidden_size < 1:
            raise ValueError(
                f"{type(self).__name__}: input_size={input_size} or hidden_size={hidden_size} is too small"
            )
        self.mode, self.input_size, self.hidden_size, self.bias = mode, input_size, hidden_size, bias

    def _add_weights(self, suffix: str, inputs: int, hidden: int, **placement: Any) -> None:
        rows = CELLS[self.mode].gates * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, inputs), "weight_hh": (rows, hidden)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        for name, shape in shapes.items():
            self.register_parameter(name + suffix, Parameter(empty(shape, **placement)))

    def _weights(self, suffix: str = "") -> Weights:
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        return Weights(*(getattr(self, name + suffix) for name in names[: 4 if self.bias else 2]))

    def reset_parameters(self) -> None:
        """Draw every value uniformly within 1 / sqrt(hidden_size) of zero."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def _is_batch(self, input: Tensor, batch_ndim: int) -> bool:
        name = type(self).__name__
        shape = require_tensor(name, input).shape
        if len(shape) not in (batch_ndim - 1, batch_ndim):
            raise ValueError(f"{name}: expected {batch_ndim - 1} or {batch_ndim} dimensions, got shape {list(shape)}")
        if shape[-1] != self.input_size:
            raise RuntimeError(f"{name}: expected {self.input_size} features, got an input of shape {list(shape)}")
        return len(shape) == batch_ndim

    def _initial(self, input: Tensor, hx: Any, leading: Sequence[int], hidden: int) -> State:
        """The caller's state, or zeros."""
        name, shapes = type(self).__name__, [[*leading, hidden]]
        if self.mode == "LSTM":
            shapes.append([*leading, self.hidden_size])
        if hx is None:
            return tuple(input.new_zeros(shape) for shape in shapes)
        state = tuple(hx) if self.mode == "LSTM" and isinstance(hx, tuple | list) else (hx,)
        if (given := [list(require_tensor(name, part, "hx").shape) for part in state]) != shapes:
            raise RuntimeError(
                f"{name}: an input of shape {list(input.shape)} needs a state of shapes {shapes}, not {given}"
            )
        return state

    def extra_repr(self) -> str:
        options = ((name, getattr(self, name), default) for name, default in self._defaults.items())
        unusual = "".join(f", {name}={value}" for name, value, default in options if value != default)
        return f"{self.input_size}, {self.hidden_size}{unusual}"


class _Cell(Recurrent):
    _defaults: ClassVar[dict[str, Any]] = {"bias": True}
    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, hidden_size, device=device, dtype=dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        is_batch = self._is_batch(input, 2)
        state = self._initial(input, hx, input.shape[:-1], self.hidden_size)
        if not is_batch:
            input, state = input.unsqueeze(0), tuple(part.unsqueeze(0) for part in state)
        after = recur(self.mode, input.unsqueeze(0), state, self._weights())[:, 1]
        # Copies, as backward reads the op's result, and the caller may write to these.
        state = tuple(part.clone() for part in (after if is_batch else after.squeeze(1)).unbind(0))
        return state if self.mode == "LSTM" else state[0]


class LSTMCell(_Cell):
    """One step of an `LSTM`: from an input, [N, input_size] or [input_size], and `(h, c)`, the next `(h, c)`."""

    mode = "LSTM"


class GRUCell(_Cell):
    """One step of a `GRU`: from an input, [N, input_size] or [input_size], and `h`, the next `h`."""

    mode = "GRU"


class RNNCell(_Cell):
    """One step of an `RNN`: from an input, [N, input_size] or [input_size], and `h`, the next `h`."""

    _defaults: ClassVar[dict[str, Any]] = {"bias": True, "nonlinearity": "tanh"}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *args: Any,
        **placement: Any,
    ) -> None:
        self.mode, self.nonlinearity = plain_mode("RNNCell", nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, *args, **placement)
