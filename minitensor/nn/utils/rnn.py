"""Batches of sequences that differ in length: padded to the longest, or packed with no padding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.tensor.creation import arange, tensor
from minitensor.ops.tensor.joining import cat

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class _Packed(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


def _casting(dtype: dtypes.dtype) -> Callable[[PackedSequence], PackedSequence]:
    return lambda self: self.to(dtype)


class PackedSequence(_Packed):
    """`data` has the first step of every sequence, longest sequence first, then the second steps, and so on.

    `batch_sizes`, which stays on the CPU, counts the sequences at each step. `sorted_indices` gives each one's place in
    the caller's batch, unless that was sorted, and `unsorted_indices` is its inverse.
    """

    def __new__(
        cls,
        data: Any,
        batch_sizes: Any = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        if batch_sizes is None:  # as generic code rebuilds a tuple
            return cls(*data)
        if not require_tensor("PackedSequence", batch_sizes, "batch_sizes").device.type == "cpu":
            raise ValueError(f"PackedSequence: batch_sizes must be on the CPU, not on {batch_sizes.device}")
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def _with(self, data: Tensor, move: Callable[[Tensor], Tensor]) -> Self:
        orders = (None if x is None else move(x) for x in (self.sorted_indices, self.unsorted_indices))
        return self if data is self.data else type(self)(data, self.batch_sizes, *orders)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        data = self.data.to(*args, **kwargs)
        return self._with(data, lambda x: x.to(data.device))

    def cpu(self) -> Self:
        return self._with(self.data.cpu(), Tensor.cpu)

    def cuda(self, *args: Any, **kwargs: Any) -> Self:
        data = self.data.cuda(*args, **kwargs)
        return self._with(data, lambda x: x.to(data.device))

    def pin_memory(self) -> Self:
        return self._with(self.data.pin_memory(), Tensor.pin_memory)

    def is_pinned(self) -> bool:
        return self.data.is_pinned()

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    half, float, double = _casting(dtypes.float16), _casting(dtypes.float32), _casting(dtypes.float64)
    long, int = _casting(dtypes.int64), _casting(dtypes.int32)


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The indices that undo an ordering."""
    return None if permutation is None else permutation.argsort()


def _occupied(batch_sizes: Tensor, order: Tensor | None, like: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Where each row of packed data lies in the two leading dimensions of a padded batch."""
    is_present = arange(int(batch_sizes[0]), device=batch_sizes.device) < batch_sizes[:, None]
    steps, ranks = is_present.nonzero().to(like.device).T
    sequences = ranks if order is None else order[ranks]
    return (sequences, steps) if batch_first else (steps, sequences)


def _exceeding(counts: Tensor) -> Tensor:
    """For each n below the first of some falling counts, how many exceed n: batch sizes from lengths, and back."""
    return (counts > arange(int(counts[0]), device=counts.device)[:, None]).sum(1)


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack a batch of [L, N, ...], or with `batch_first` [N, L, ...]. With `enforce_sorted`, the longest come first."""
    op, shape = "pack_padded_sequence", list(require_tensor("pack_padded_sequence", input).shape)
    counts = lengths.to(CPU, dtypes.int64) if isinstance(lengths, Tensor) else tensor(lengths, device=CPU).long()
    if len(shape) < 2 or counts.shape != (shape[not batch_first],) or not input.numel():
        raise RuntimeError(
            f"{op}: expected a batch that is not empty, and a length for each sequence; "
            f"got shapes {shape} and {list(counts.shape)} with {batch_first=}"
        )
    falling, order = counts.sort(descending=True)
    if falling[-1] < 1 or falling[0] > shape[batch_first]:
        raise RuntimeError(f"{op}: lengths must be from 1 to {shape[batch_first]}, got {counts.tolist()}")
    if enforce_sorted and not falling.equal(counts):
        raise RuntimeError(f"{op}: the lengths {counts.tolist()} do not decrease; pass enforce_sorted=False")
    batch_sizes, places = _exceeding(falling), None if enforce_sorted else order.to(input.device)
    return PackedSequence(input[_occupied(batch_sizes, places, input, batch_first)], batch_sizes, places)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """Undo `pack_padded_sequence`: the batch, padded to its longest sequence or to `total_length`, and the lengths."""
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"pad_packed_sequence: expected a PackedSequence, not {type(sequence).__name__}")
    data, batch_sizes, order, inverse = sequence
    if total_length is not None and total_length < len(batch_sizes):
        raise ValueError(f"pad_packed_sequence: {total_length=}, but a sequence has {len(batch_sizes)} steps")
    lengths = _exceeding(batch_sizes)
    leading = len(lengths), total_length or len(batch_sizes)
    padded = data.new_full((*(leading if batch_first else leading[::-1]), *data.shape[1:]), padding_value)
    padded[_occupied(batch_sizes, order, data, batch_first)] = data
    return padded, lengths if inverse is None else lengths[inverse.to(lengths.device)]


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stack sequences of [length, ...] as [L, N, ...], or [N, L, ...], padding each to the longest."""
    op, sequences = "pad_sequence", list(sequences)
    shapes = [list(require_tensor(op, x, "a sequence").shape) for x in sequences]
    if not shapes or not all(shape and shape[1:] == shapes[0][1:] for shape in shapes):
        raise RuntimeError(f"{op}: expected tensors that differ only in their first dimension, got shapes {shapes}")
    if padding_side not in ("left", "right"):
        raise ValueError(f"{op}: padding_side must be 'left' or 'right', not {padding_side!r}")
    longest, trailing, pieces = max(shape[0] for shape in shapes), shapes[0][1:], list[Tensor]()
    margin = sequences[0].new_full((), padding_value)
    for x in sequences:
        pair = x.to(margin.dtype), margin.expand(longest - len(x), *trailing)
        pieces += pair if padding_side == "right" else pair[::-1]
    padded = cat(pieces).view(len(sequences), longest, *trailing)
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False
) -> list[Tensor]:
    """Undo `pad_sequence`."""
    counts = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    return [x[:count].clone() for x, count in zip(padded_sequences.unbind(1 - batch_first), counts, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack sequences of [length, ...]."""
    return pack_padded_sequence(pad_sequence(sequences, True), [*map(len, sequences)], True, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """Undo `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences, batch_first=True), batch_first=True)
