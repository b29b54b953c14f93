"""What convolution and pooling share: arguments for each axis, sliding windows, and any input as a batch of images."""

from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, integers
from minitensor.core.tensor import Tensor, require_tensor
from minitensor_kernels import layout
from minitensor_kernels.window import Axis

Pair = int | Sequence[int]

_LARGEST = 2**31 - 1  # of any window's size, stride, padding or dilation, so that the kernels' products fit in 64 bits


def pair(op: str, name: str, value: Pair, least: int = 1) -> tuple[int, int]:
    values = (value,) if type(value) is int else integers(op, name, value)
    if not (0 < len(values) < 3 and least <= values[0] <= _LARGEST and least <= values[-1] <= _LARGEST):
        raise RuntimeError(f"{op}: {name} must be one or two integers from {least} to {_LARGEST}, not {value}")
    return values[0], values[-1]


@remembered
def per_axis(op: str, name: str, value: Pair, axes: int, least: int = 1) -> tuple[int, ...]:
    """An option for any number of axes. One value stands for all."""
    values = integers(op, name, value)
    if len(values) not in (1, axes) or not least <= min(values) <= max(values) <= _LARGEST:
        wanted = "one integer" if axes == 1 else f"one or {axes} integers"
        raise RuntimeError(f"{op}: {name} must be {wanted} from {least} to {_LARGEST}, not {value}")
    return values * (axes // len(values))


class named:
    """Refusals from the block start with the name of the op that was called, and say `how` it is computed."""

    def __init__(self, op: str, how: str = "") -> None:
        self._op, self._how = op, how

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if kind is RuntimeError:  # and not one such as a lack of memory, which a caller may catch by its class
            raise RuntimeError(f"{self._op}: {self._how}{', ' * bool(self._how)}{error}") from None


def output_size(x: Spec, window: Sequence[Axis], ceil_mode: bool = False) -> tuple[int, ...]:
    sizes = []
    for size, axis in zip(x.shape[2:], window, strict=True):
        room = size + 2 * axis.padding - axis.span
        count = (layout.ceil_div(room, axis.stride) if ceil_mode else room // axis.stride) + 1
        if ceil_mode and (count - 1) * axis.stride >= size + axis.padding:  # the last window must start on the image
            count -= 1
        if size == 0 or count < 1:
            raise RuntimeError(
                f"an input of shape {list(x.shape)} with padding {[axis.padding for axis in window]} is too small "
                f"for a window that spans {[axis.span for axis in window]}"
            )
        sizes.append(count)
    return tuple(sizes)


def batched(op: str, input: Tensor, compute: Callable[[Tensor], Any], axes: int = 2) -> Any:
    """Apply a function of batches, such as [N, C, H, W] for two axes, to a batch or to a single sample."""
    ndim = require_tensor(op, input).ndim
    if ndim == axes + 2:
        return compute(input)
    if ndim != axes + 1:
        sizes = ("L", "H, W", "D, H, W")[axes - 1]
        raise RuntimeError(f"{op}: expected an input of shape [N, C, {sizes}] or [C, {sizes}], got {list(input.shape)}")
    result = compute(input.unsqueeze(0))
    return tuple(part.squeeze(0) for part in result) if isinstance(result, tuple) else result.squeeze(0)


def _along_row(op: str, name: str, value: Any) -> Any:
    """An option for both axes of an image, with the value that changes nothing for the first."""
    if name == "weight":
        if require_tensor(op, value, name).ndim != 3:
            raise RuntimeError(f"{op}: expected a weight of 3 dimensions, got shape {list(value.shape)}")
        return value.unsqueeze(2)
    if value is None or isinstance(value, str) or (isinstance(value, tuple | list) and not value):
        return value
    return 0 if "padding" in name else 1, *per_axis(op, name, value, 1, 0)


def as_row(op: str, function: Callable[..., Any], input: Tensor, along: dict[str, Any], **others: Any) -> Any:
    """Apply a function of images to sequences, as images of one row."""
    if require_tensor(op, input).ndim not in (2, 3):
        raise RuntimeError(f"{op}: expected an input of shape [N, C, L] or [C, L], got {list(input.shape)}")
    options = {name: _along_row(op, name, value) for name, value in along.items()}
    with named(op, "with the sequence as an image of one row"):
        result = function(input.unsqueeze(-2), **options, **others)
    return tuple(part.squeeze(-2) for part in result) if isinstance(result, tuple) else result.squeeze(-2)
