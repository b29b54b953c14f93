"""The field of a `Summary.Value` message for each kind of data. The numbers are those of TensorBoard's schema."""

from typing import Any

from minitensor.base import dtypes
from minitensor.core.tensor import Tensor
from minitensor.ops.selection.histograms import histogram as count_in_bins
from minitensor.ops.tensor.creation import as_tensor
from minitensor.utils.tensorboard.encoding import field, float32_field, png

_STRING = 7  # among TensorFlow's dtypes
_COLUMNS = 8  # of a batch of images
_RISING = [1e-12 * 1.1**power for power in range(774)]  # to 1e20
_TENSORFLOW_EDGES = [*(-edge for edge in reversed(_RISING)), 0.0, *_RISING]


def _on_cpu(data: Any) -> Tensor:
    return as_tensor(data.detach() if isinstance(data, Tensor) else data, device="cpu")


def scalar(value: Any) -> bytes:
    return float32_field(2, float(value.item() if hasattr(value, "item") else value))


def text(string: str) -> bytes:
    tensor = field(1, _STRING) + field(2, field(2, field(1, 1))) + field(8, string)
    return field(8, tensor) + field(9, field(1, field(1, "text")))


def histogram(values: Any, bins: Any) -> bytes:
    x = _on_cpu(values).double().flatten()
    if not x.numel() or not x.isfinite().all():
        raise ValueError("add_histogram: expected one value or more, all finite")
    if isinstance(bins, str) and bins != "tensorflow":
        raise NotImplementedError(f"add_histogram: bins={bins!r} is not supported; give 'tensorflow', a count or edges")
    if not isinstance(bins, int):
        bins = as_tensor(_TENSORFLOW_EDGES if isinstance(bins, str) else bins, dtype=dtypes.float64, device="cpu")
    counts, edges = (part.tolist() for part in count_in_bins(x, bins))
    used = [place for place, count in enumerate(counts) if count] or [0]
    first, end = used[0], used[-1] + 1
    totals = x.min(), x.max(), x.numel(), x.sum(), x.dot(x)
    # Only right edges are stored, so an empty bin goes first.
    fields: list[tuple[int, Any]] = [*enumerate(totals, 1), *((6, edge) for edge in edges[first : end + 1])]
    fields += [(7, count) for count in (0, *counts[first:end])]
    return field(5, b"".join(field(number, float(value)) for number, value in fields))


def image(data: Any, layout: str) -> bytes:
    """Floats run from 0 to 1. A batch is laid out as a grid."""
    x, layout = _on_cpu(data), layout.upper()
    if len({*layout}) != len(layout) or len(layout) != x.ndim or not {*"HW"} <= {*layout} <= {*"NCHW"}:
        raise ValueError(f"add_image: dataformats={layout!r} does not describe the shape {list(x.shape)}")
    whole = "".join(letter for letter in "NC" if letter not in layout) + layout
    x = x[(None,) * (4 - x.ndim)].permute([whole.index(letter) for letter in "NHWC"])
    count, height, width, channels = x.shape
    if channels not in (1, 3, 4) or not x.numel():
        raise ValueError(f"add_image: expected pixels of 1, 3 or 4 channels, got {list(x.shape)} as NHWC")
    columns = min(count, _COLUMNS)
    rows = -(-count // columns)
    cells = x.new_zeros(rows * columns, height, width, channels, dtype=dtypes.uint8)
    cells[:count] = x if x.dtype is dtypes.uint8 else (x.float() * 255).clamp_(0, 255)
    pixels = cells.unflatten(0, (rows, columns)).transpose(1, 2).numpy().tobytes()
    sizes = rows * height, columns * width, channels
    return field(
        4, b"".join(field(number, size) for number, size in enumerate(sizes, 1)) + field(4, png(pixels, *sizes))
    )
