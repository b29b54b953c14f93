"""A matrix product for each group of rows, as in a mixture of experts. Where the groups end is data, not shape."""

from collections.abc import Sequence

from minitensor.base import dtypes, mode
from minitensor.base.op import Op
from minitensor.base.spec import Spec
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.pointwise import floating_input, same_dtype
from minitensor.ops.math.matmul import bmm
from minitensor.ops.tensor.indexing import require_indices
from minitensor.ops.tensor.lookup import check_range
from minitensor_kernels.expression import Buffer, where
from minitensor_kernels.plan import Plan


def _cut_size(a: Spec | Buffer, b: Spec | Buffer) -> int:
    """The groups cut the rows of a if each has a matrix of b, and otherwise the depth."""
    return a.shape[0] if len(b.shape) == 3 else a.shape[1]


def _infer(a: Spec, b: Spec, offs: Spec) -> Spec:
    require_indices(offs, "offs: ")
    same_dtype(mat_a=a, mat_b=b)
    return a.like((*(offs.shape if b.ndim == 2 else ()), a.shape[0], b.shape[-1]))


def _kernel(plan: Plan, out: Buffer, a: Buffer, b: Buffer, offs: Buffer) -> None:
    groups = offs.numel
    if not (groups and out.numel and a.numel):
        plan.map({out: 0})
        return
    bounds = plan.temporary("int64", [groups + 1])
    starts, ends = bounds.slice(0, 0, groups), bounds.slice(0, 1, groups)
    plan.map({bounds.slice(0, 0, 1): 0})
    plan.map({ends: offs})
    check_range(plan, plan.compute(where(starts <= ends, ends, -1), [groups]), _cut_size(a, b) + 1)
    plan.grouped_matmul(out, a, b, bounds)


def _bad_offset(value: int, a: Spec, b: Spec, offs: Spec) -> Exception:
    found = f"one is {value}" if value > 0 else "they fall"
    return RuntimeError(f"grouped_mm: offs must rise from 0 to at most {_cut_size(a, b)}, but {found}")


def _product(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return apply(GROUPED_MM, (a, b, offs))


def _left_grad(g: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return _product(g, b.mT, offs) if b.ndim == 3 else _product(b, g.mT, offs).mT


def _right_grad(g: Tensor, a: Tensor, offs: Tensor, specs: Sequence[Spec]) -> Tensor:
    is_transposed = specs[1].ndim == 3 and specs[1].strides[1] == 1  # then so is its gradient, which saves a copy
    return _product(g.mT, a, offs).mT if is_transposed else _product(a.mT, g, offs)


GROUPED_MM = Op(
    "grouped_mm",
    "a b offs",
    _infer,
    _kernel,
    {"a": _left_grad, "b": _right_grad},
    fault=_bad_offset,
    cost=lambda outputs, inputs: 2 * inputs[0].numel * inputs[1].shape[-1],
)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Multiply each group of the rows of [S, K] by its matrix of [G, K, N]. `offs`, [G], says where each group ends.

    Rows past the last group give zeros. With shapes [G, M, K] and [K, S] the groups are of columns, and with [M, S] and
    [S, N] they cut the depth and give [G, M, N]. Two batches of matrices take no `offs`. Autocast changes nothing.
    """
    op = "grouped_mm"
    a, b = floating_input(op, mat_a, "mat_a"), floating_input(op, mat_b, "mat_b")
    shapes = f"shapes {list(a.shape)} and {list(b.shape)}"
    if not {a.ndim, b.ndim} <= {2, 3} or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"{op}: expected matrices or batches of them, with equal inner sizes, got {shapes}")
    if bias is not None:
        raise RuntimeError(f"{op}: a bias is not supported; add it to the result")
    if out_dtype not in (None, a.dtype):
        raise RuntimeError(f"{op}: out_dtype must be that of the inputs, {a.dtype.name}, not {out_dtype}")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError(f"{op}: {shapes} {'need' if offs is None else 'take no'} offs")
    if offs is None:
        with mode.using(autocast=None):
            return bmm(mat_a, mat_b)
    ends, batch = require_tensor(op, offs, "offs"), a.shape[:-2] + b.shape[:-2]
    if ends.ndim != 1 or batch not in ((), ends.shape):
        raise RuntimeError(f"{op}: {shapes} need a vector of offs with an end for each group, got {list(ends.shape)}")
    return _product(mat_a, mat_b, offs) if a.ndim == 2 else _product(mat_b.mT, mat_a.mT, offs).mT.contiguous()
