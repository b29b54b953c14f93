"""What a device must be able to do. An op describes its work in these terms once, for every device.

A `Plan` only takes notes: it sees shapes and strides but no data, and it runs once for each distinct call. `finish`
turns the notes into a launch that needs nothing but addresses and numbers.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from minitensor_kernels import expression, layout, ordering, pooling, slabs, teams
from minitensor_kernels.attention import Problem, TiledAttention
from minitensor_kernels.bags import Bags
from minitensor_kernels.dtypes import ITEMSIZE, is_half
from minitensor_kernels.epilogue import PLAIN, Epilogue, Moments
from minitensor_kernels.expression import Buffer, Expr, Late, Number
from minitensor_kernels.operands import Assignments, Fold, identity, steps_of
from minitensor_kernels.ordering import Ranking
from minitensor_kernels.packing import Packed
from minitensor_kernels.quantized import Cells, Quantized, add_product_by_panels
from minitensor_kernels.resampling import Filter
from minitensor_kernels.sampling import Sampling
from minitensor_kernels.scanning import Combine
from minitensor_kernels.window import Window

# Takes the operands in the order in which the plan declared them, then the workspace if it has one. Returns None, or
# the offending value if a kernel met a bad index or divisor. Memory is passed as any object with an `address`.
Launch = Callable[[list[Any]], int | None]

WORKSPACE = -1  # the last operand
FAULT = -2  # the address of two words for a kernel to set: a flag, and the offending value


_SHORT_FOLD = 8  # a folded loop shorter than this would waste most of each vector


class Multiplier(NamedTuple):
    """A right operand that is ready for many rows."""

    b: Buffer
    packed: Buffer | None = None  # a copy in the device's own form


class Plan(ABC):
    narrows_numbers = False  # see `expression.lower`
    skips_scans = False  # see `scan`
    tile_elements = 1 << 18  # of a tile that several passes work on in turn, so that it stays in the cache
    in_place_depth = 0  # up to which the residual of a `matmul` may be its own result
    may_recut_rows = False  # whether a map may change the order of the sums along rows that it reads
    row_alignment = 1  # bytes, at whose multiples the rows of a matrix should start

    def __init__(self) -> None:
        self.operand_count = 0
        self.workspace_size = 0
        self._workspace_in_use = 0

    def _next_operands(self, count: int, aligned: bool = True) -> Late:
        self.operand_count += count
        return Late(tuple(range(self.operand_count - count, self.operand_count)), 0, aligned)

    def input(self, dtype: str, shape: Sequence[int], strides: Sequence[int], aligned: bool = True) -> Buffer:
        """Declare two operands: memory, and an offset into it in bytes. `aligned` says that they add up to 16s."""
        return Buffer(dtype, tuple(shape), tuple(strides), self._next_operands(2, aligned))

    def output(self, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Buffer:
        """Declare one operand: memory."""
        return Buffer(dtype, tuple(shape), tuple(strides), self._next_operands(1))

    def number(self, dtype: str) -> Number:
        """Declare one operand: a Python float for "float64", and otherwise an int, a bool or None."""
        return Number(dtype if dtype == "float64" else "int64", self._next_operands(1))

    def temporary(self, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> Buffer:
        """Uninitialised room in the workspace."""
        address = Late((WORKSPACE,), self._workspace_in_use)
        self._workspace_in_use += layout.round_up(max(math.prod(shape), 1) * ITEMSIZE[dtype], 64)
        self.workspace_size = max(self.workspace_size, self._workspace_in_use)
        return Buffer(dtype, tuple(shape), layout.dense_strides(shape, order), address)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Temporaries that are made in the block end with it, and later ones take their room."""
        in_use = self._workspace_in_use
        yield
        self._workspace_in_use = in_use

    def has_freed_room(self) -> bool:
        """Whether the next temporary would lie where an earlier one did."""
        return self._workspace_in_use < self.workspace_size

    def room_for_moments(self, dtype: str, rows: int, columns: int, run: int) -> Moments:
        return Moments(self.temporary(dtype, [layout.ceil_div(rows, run), 3, columns]), run, rows)

    def compute(self, value: Expr, shape: Sequence[int], order: Sequence[int] | None = None) -> Buffer:
        """A temporary that holds an expression's values."""
        result = self.temporary(value.dtype, shape, order)
        self.map({result: value})
        return result

    def dense(self, buffer: Buffer, order: Sequence[int] | None = None) -> Buffer:
        """The buffer if it has no gaps and lies in this order, and otherwise a copy that does."""
        if layout.is_dense(buffer.shape, buffer.strides, order):
            return buffer.restride(buffer.shape, layout.dense_strides(buffer.shape, order))
        return self.compute(buffer, buffer.shape, order)

    def widened(self, buffer: Buffer, order: Sequence[int] | None = None) -> Buffer:
        """The buffer, or a float32 copy of a half-precision one."""
        return self.compute(buffer.widen(), buffer.shape, order) if is_half(buffer.dtype) else buffer

    @contextmanager
    def narrowing(self, out: Buffer, epilogue: Epilogue = PLAIN) -> Iterator[Buffer]:
        """A buffer to fill in place of `out`: if that is half-precision, a float32 one that is then copied to it.

        Only that copy applies the epilogue.
        """
        wide = self.temporary("float32", out.shape, layout.memory_order(out.strides)) if is_half(out.dtype) else out
        yield wide
        if wide is not out:
            self.map({out: epilogue.applied_to(wide, out.dtype)})

    @abstractmethod
    def finish(self) -> Launch:
        """Compile what is missing, and return the launch."""

    @abstractmethod
    def map(self, assignments: Assignments) -> None:
        """Fill buffers of one shape in one pass. Values are broadcast and cast. Each element is read, then written."""

    def map_each(self, many: Sequence[Assignments]) -> None:
        """Several independent maps. A device may run those that differ only in their buffers as one."""
        for assignments in many:
            self.map(assignments)

    @abstractmethod
    def accumulator(self, dtype: str) -> str:
        """The dtype that long sums of this dtype are kept in."""

    def reduce(self, combine: str, values: Sequence[Expr], dims: Sequence[int]) -> list[Buffer]:
        """Fold values of one dtype along `dims` with "add", "mul", "maximum" or "minimum", reading them once.

        The results are temporaries that keep `dims` with size 1. Cast the values to `accumulator` first for a sum.

        One pass folds one loop, in chunks whose length depends on shapes alone, and the next pass folds the chunks'
        results. That shares the work without letting the number of threads into the result, and keeps errors small.
        """
        values = [value.widen() for value in values]
        tree, dtype = expression.lower(values, self.narrows_numbers), values[0].dtype
        shape = layout.broadcast_shapes(*(leaf.shape for leaf in tree.leaves))
        result_shape = [1 if dim in dims else size for dim, size in enumerate(shape)]
        if 0 in shape:
            return [self.compute(expression.number(identity(combine, dtype)).to(dtype), result_shape) for _ in values]
        leaves = [leaf.expand(shape) for leaf in tree.leaves]
        # Follow the memory order of the buffer that varies the most.
        main = max(leaves, key=lambda x: (isinstance(x, Buffer), sum(stride != 0 for stride in x.strides)))
        order, steps = layout.memory_order(main.strides), [steps_of(leaf) for leaf in leaves]
        kept_dims = [dim for dim in order if dim not in dims]
        kept = layout.coalesce(shape, steps, kept_dims)
        folded = layout.coalesce(shape, steps, [dim for dim in order if dim in dims])
        if not folded:
            return [self.compute(value, shape) for value in values]

        # Fold the longest loop now. The others, and its chunks, become dimension 0 of the partial results.
        length, fold_steps = folded.pop(max(range(len(folded)), key=lambda index: folded[index][0]))
        which = leaves.index(main)
        across = bool(kept) and (0 < kept[-1][1][which] < fold_steps[which] or length < min(_SHORT_FOLD, kept[-1][0]))
        inner = kept.pop() if across else (1, fold_steps)
        fold = Fold(combine, dtype, tree, leaves, folded + kept, inner, (length, fold_steps), across)
        chunk = self._chunk_length(fold)
        depth = layout.ceil_div(length, chunk) * math.prod(size for size, _ in folded)
        result_order = [0, *(1 + dim for dim in dims), *(1 + dim for dim in kept_dims)]
        partials = [self.temporary(dtype, [depth, *result_shape], result_order) for _ in values]
        self._add_fold(fold, chunk, partials)
        if depth > 1:
            partials = self.reduce(combine, partials, [0])
        return [partial.restride(partial.shape[1:], partial.strides[1:]) for partial in partials]

    def reduce_and_map(
        self, combine: str, values: Sequence[Expr], dims: Sequence[int], finish: Callable[..., Assignments]
    ) -> None:
        """`map` what `finish` makes of the results of `reduce`, into buffers that the values do not read.

        A device may do that in the reduction's last pass.
        """
        self.map(finish(*self.reduce(combine, values, dims)))

    def reduce_rows(
        self,
        combine: str,
        values: Sequence[Expr],
        x: Buffer,
        dims: Sequence[int],
        finish: Callable[[Expr], Expr] | None = None,
    ) -> Sequence[Expr]:
        """`reduce` for values of x's shape, with `finish` applied to each result.

        A device may put the work off until a map reads the results, and then go through each row of x only once. So
        nothing that the values read may change before that, and each `map` or `map_each` that reads them may pay again.
        """
        totals = self.reduce(combine, values, dims)
        return [self.compute(finish(total), total.shape) for total in totals] if finish else totals

    def sum_pixels(self, terms: Callable[..., Sequence[Expr]], *images: Buffer) -> list[Buffer]:
        """Sums along the last dimension of what `terms` makes of images, [N, C, pixels], which are not empty.

        The bits are the same whether those lie row-major or channels-last.
        """
        return self.reduce("add", terms(*map(self.dense, images)), [2])

    @abstractmethod
    def _chunk_length(self, fold: Fold) -> int: ...

    @abstractmethod
    def _add_fold(self, fold: Fold, chunk: int, partials: Sequence[Buffer]) -> None:
        """Fill each of the partial results, which lie as [chunk][outer loops][inner loop]."""

    @abstractmethod
    def matmul(self, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, epilogue: Epilogue = PLAIN) -> None:
        """out[..., M, N] = a[..., M, K] @ b[..., K, N] + bias[N]. `out` is dense, and the batches broadcast to it."""

    def matmul_packed(self, out: Buffer, a: Buffer, b: Packed, bias: Buffer | None, epilogue: Epilogue) -> None:
        """`matmul` of matrices, with its bits."""
        matrix = self.temporary(a.dtype, b.panels.shape, (1, 0))
        self.map_each([{plain: block} for block, plain in b.blocks_beside(matrix)])
        self.matmul(out, a, matrix, bias, epilogue)

    def matmul_lean(self, out: Buffer, a: Buffer, b: Buffer, bias: Buffer | None = None, adds: bool = False) -> None:
        """`matmul` of matrices that are too large to copy. With `adds` it adds to `out`, which may also be float32.

        Rows may be padded to `row_alignment`.
        """
        slabs.multiply(self, out, a, b, bias, adds)

    def matmul_of_widened(self, out: Buffer, a: Buffer, b: Buffer) -> None:
        """`matmul` in float32 for operands that need no more digits than float16 has."""
        self.matmul(out, a, b)

    def matmul_unrounded(self, out: Buffer, a: Buffer, b: Buffer) -> None:
        """`matmul` of half precision into float32."""
        self.matmul_of_widened(out, self.widened(a), self.widened(b))

    def multiplier(self, b: Buffer, uses: int) -> Multiplier:
        """Get a matrix ready to `multiply` others by it. It must not change meanwhile."""
        return Multiplier(b)

    def multiply(self, a: Buffer, by: Multiplier, addend: Buffer | None = None, turn: int | None = None) -> Buffer:
        """A temporary that holds the product, plus a dense row or matrix of its dtype. Half may come as float32.

        `turn` counts the uses of a multiplier that has many, so that each can start where the one before ended.
        """
        bias, residual = (addend, None) if addend and len(addend.shape) == 1 else (None, addend)
        out = self.temporary(a.dtype, [a.shape[0], by.b.shape[1]])
        with self.scope():
            self.matmul(out, a, by.b, bias, Epilogue(residual))
        return out

    def shares(self, rows: int, by: Multiplier | None = None) -> Iterator[range]:
        """Cut up rows that go through many maps and products, each by itself. A device may run the shares at once.

        The loop's body plans one share, whose bits must not depend on its size. Those of `multiply` do not.
        """
        yield range(rows)

    def keep_temporaries(self) -> None:
        """Later ones take none of the room that has been used so far, even in scopes that have ended."""
        self._workspace_in_use = self.workspace_size

    def matmul_quantized(
        self, out: Buffer, a: Buffer, weight: Quantized, bias: Buffer | None, epilogue: Epilogue, transposed: bool
    ) -> None:
        """out[M, N] = a[M, K] @ weight[N, K].T + bias[N], or with `transposed`, a @ weight.

        `out` and a are dense, and neither is empty.
        """
        add_product_by_panels(self, out, a, weight, bias, epilogue, transposed)

    @abstractmethod
    def run_cells(self, job: Cells) -> None:
        """Pack or unpack a quantised weight."""

    @abstractmethod
    def grouped_matmul(self, out: Buffer, a: Buffer, b: Buffer, bounds: Buffer) -> None:
        """A product for each group g, from `bounds[g]` up to `bounds[g + 1]`. The bounds are int64, and rise from 0.

        With b[G, K, N] they cut the rows of a and of `out`, whose other rows get zeros. With b[K, N] they cut the
        depth, and `out` is [G, M, N]. Neither `out` nor a is empty.
        """

    @abstractmethod
    def convolve(
        self,
        y: Buffer,
        x: Buffer,
        weight: Buffer,
        bias: Buffer | None,
        window: Window,
        groups: int,
        epilogue: Epilogue = PLAIN,
    ) -> Moments | None:
        """Here and below, images have the shape [N, C, H, W], and those that are written lie channels-last.

        Returns y's moments if the epilogue asks for them, unless the kernel never holds y's final values.
        """

    def convolve_packed(
        self, y: Buffer, x: Buffer, panels: Buffer, bias: Buffer | None, window: Window, epilogue: Epilogue
    ) -> None:
        """With a weight that is cut into [blocks of channels, panels of filters, kH, kW, channel, filter]."""
        weight = self.dense(panels.permute(1, 5, 0, 4, 2, 3)).reshape(y.shape[1], x.shape[1], *panels.shape[2:4])
        self.convolve(y, x, weight, bias, window, 1, epilogue)

    @abstractmethod
    def convolve_input_grad(
        self, dx: Buffer, dy: Buffer, weight: Buffer, window: Window, groups: int, epilogue: Epilogue = PLAIN
    ) -> None: ...

    @abstractmethod
    def convolve_weight_grad(self, dweight: Buffer, dy: Buffer, x: Buffer, window: Window, groups: int) -> None: ...

    def finish_product(
        self,
        product: Buffer,
        assignments: Assignments,
        terms: Sequence[Expr] = (),
        keep: bool = True,
        finish: Callable[..., Assignments] | None = None,
    ) -> None:
        """`map` over the result of the product or convolution that was planned last, and then sum each of `terms`.

        `product` is [rows, columns], or images, whose channels are the columns. There is a sum for each column, which
        `finish` gets as in `reduce_and_map`. The terms see what the map wrote, which may include `product` itself.
        Without `keep`, nothing reads the bare product afterwards.

        A device may do all this to each tile of the product before storing it. Only the order of the sums then differs.
        """
        if assignments:
            self.map(assignments)
        if finish:
            self.reduce_and_map("add", terms, [0, *range(2, len(product.shape))], finish)

    def attention(self, out: Buffer, log_sums: Buffer, problem: Problem) -> None:
        """`log_sums`, [..., L, 2], gets each row's log-sum-exp as two terms: its greatest score, and the rest.

        In one number, a mask of -1e9 over a whole row would swallow the second. Only the same device's
        `attention_grad` reads them, so it may keep the first term in units of its own.
        """
        TiledAttention(self, problem).forward(out, log_sums)

    def attention_grad(
        self,
        dq: Buffer,
        dk: Buffer,
        dv: Buffer,
        dout: Buffer,
        out: Buffer,
        log_sums: Buffer,
        problem: Problem,
        dmask: Buffer | None = None,
    ) -> None:
        """The gradients may have any strides."""
        TiledAttention(self, problem).backward((dq, dk, dv), dmask, dout, out, log_sums)

    def max_pool(self, y: Buffer, places: Buffer, x: Buffer, window: Window | None) -> None:
        """`places` gets each maximum's `row * W + column` as int32. Without a window, the windows adapt to `y`."""
        self._pool("max", y, x, window, places.address)

    def max_pool_grad(self, dx: Buffer, dy: Buffer, places: Buffer, window: Window | None) -> None:
        self._pool("max_grad", dx, dy, window, self.images(places).address)

    def average_pool(self, y: Buffer, x: Buffer, window: Window | None, count_padding: bool, divisor: int) -> None:
        """A `divisor` of 0 stands for each window's own size."""
        self._pool("average", y, x, window, int(count_padding), divisor)

    def average_pool_grad(
        self, dx: Buffer, dy: Buffer, window: Window | None, count_padding: bool, divisor: int
    ) -> None:
        self._pool("average_grad", dx, dy, window, int(count_padding), divisor)

    def images(self, x: Buffer) -> Buffer:
        """Channels-last, without gaps, and aligned."""
        x = self.dense(x, layout.CHANNELS_LAST)
        return x if x.address.is_multiple_of(16) else self.compute(x, x.shape, layout.CHANNELS_LAST)

    def _pool(self, kind: str, written: Buffer, read: Buffer, window: Window | None, *options: int | Late) -> None:
        if written.numel:
            self._add_pool(pooling.describe(kind, written, self.images(read), window, options))

    @abstractmethod
    def _add_pool(self, job: pooling.Pool) -> None: ...

    @abstractmethod
    def gather(self, out: Buffer, source: Buffer, index: Buffer, dim: int, wraps: bool = False) -> None:
        """out[i, j, k] = source[i, index[i, j, k], k], for dim 1. An index out of range is a fault.

        With `wraps`, a negative index counts from the end.
        """

    @abstractmethod
    def scatter(self, out: Buffer, source: Buffer, index: Buffer, dim: int, how: str, wraps: bool = False) -> None:
        """Write source[i, j, k] to out[i, index[i, j, k], k] in order of j, for dim 1. A bad index is a fault.

        `how` is "set", "add", "mul", "maximum", "minimum", or "set_unordered" if it does not matter which of several
        writes stays. In half precision, each place is rounded only once.
        """

    def check_indices(self, index: Buffer, size: int, wraps: bool = False) -> None:  # noqa: B027
        """On a device that stops at a fault, meet a bad index now, before a scatter has written by the others."""

    @abstractmethod
    def sum_bags(self, job: Bags) -> None: ...

    @abstractmethod
    def resample(self, out: Buffer, x: Buffer, steps: Sequence[float | None], how: Filter, is_transposed: bool) -> None:
        """Resize the last dimensions, each by its step from one output to the next, unless that is None.

        `out` has no gaps. With `is_transposed`, it gets the gradient of resizing its own shape to x's.
        """

    @abstractmethod
    def sample(self, job: Sampling) -> None: ...

    def rank(
        self, indices: Buffer, x: Buffer, dim: int, largest: bool, first: int = 0, values: Buffer | None = None
    ) -> None:
        """Of the elements along `dim` in sorted order, the places and the values of those from the `first` on.

        NaN is the largest, and ties keep their order.
        """
        ordering.rank_in_rows(self, self._add_rank, Ranking(indices, values, x, largest, first), dim)

    @abstractmethod
    def _add_rank(self, job: Ranking) -> None: ...

    def search(self, out: Buffer, sequence: Buffer, values: Buffer, right: bool) -> None:
        """How many elements of a sorted row are less than each value, or with `right` no greater. NaN is the largest.

        There is one row, or else one for each row of the values, which have its dtype. `out` is dense.
        """
        if out.numel:
            self._add_search(*ordering.search_in_rows(self, out, sequence, values), right)

    @abstractmethod
    def _add_search(self, out: Buffer, sequence: Buffer, values: Buffer, right: bool) -> None: ...

    @abstractmethod
    def true_places(self, out: Buffer, mask: Buffer) -> None:
        """The first places at which a mask holds, and if too few do, its length. Both are dense, neither empty."""

    @abstractmethod
    def scan(
        self,
        terms: Sequence[Expr],
        combine: Combine,
        finish: Callable[..., Assignments],
        dim: int,
        reverse: bool = False,
        needed: Buffer | None = None,
    ) -> None:
        """Write what `finish` makes of each running total of the terms along `dim`. See `scanning`.

        `combine` and `finish` read no buffers. An output may be a term, and none is empty. If the one bool in `needed`
        is false, the outputs are right already, and a device that `skips_scans` does nothing.
        """

    def running_sums(self, out: Buffer, x: Expr, dim: int) -> None:
        """Of integers."""
        self.scan([x.to(out.dtype)], lambda earlier, later: [earlier[0] + later[0]], lambda total: {out: total}, dim)

    def for_each_matrix(self, routine: str, matrices: Sequence[Buffer], *options: bool) -> None:
        """Run a routine of `factoring` on the last two dimensions. The others broadcast to the first matrix's."""
        if (job := teams.describe(routine, matrices, options)).count:
            self._add_team_job(job)

    @abstractmethod
    def _add_team_job(self, job: teams.Job) -> None: ...
