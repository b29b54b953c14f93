"""The two looks at a complex tensor: as it is, and as floats with a last dimension for the two parts.

Autograd sees complex ops as real ones between these views. That gives PyTorch's convention, in which the gradient of
`x + iy` is `dL/dx + i dL/dy`.
"""

from typing import Any

from minitensor.base import dtypes
from minitensor.base.devices import CPU, device
from minitensor.base.dtypes import dtype
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import Spec, as_pairs, broadcast, make_spec, result_dtype
from minitensor.core.apply import apply
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import takes_out
from minitensor.ops.common.pointwise import spec_of
from minitensor.ops.tensor.creation import factory
from minitensor.ops.tensor.joining import stack
from minitensor.vm.copies import CONTIGUOUS
from minitensor_kernels.expression import position, where

_PARTS = dtypes.float16, dtypes.float32, dtypes.float64


def _infer_as_real(x: Spec) -> tuple[Spec, int]:
    if not x.dtype.is_complex:
        raise RuntimeError(f"needs a complex tensor, not {x.dtype.name}")
    return as_pairs(x), 0


@remembered
def _lies_in_pairs(x: Spec) -> bool:
    steps = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    return not x.numel or (x.strides[-1] == 1 and not any(step % 2 for step in steps))


def _infer_as_complex(x: Spec) -> tuple[Spec, int]:
    if x.dtype not in _PARTS:
        raise RuntimeError(f"needs float16, float32 or float64, not {x.dtype.name}")
    if x.shape[-1:] != (2,):
        raise RuntimeError(f"the last dimension must have size 2, but the shape is {list(x.shape)}")
    if not _lies_in_pairs(x):
        raise RuntimeError(f"the last stride must be 1 and the others even, not {list(x.strides)}; use contiguous()")
    return make_spec(x.shape[:-1], x.dtype.to_complex(), x.device, [step // 2 for step in x.strides[:-1]]), 0


VIEW_AS_REAL = Op("view_as_real", "x", _infer_as_real, None, {"x": lambda g: as_complex(g)})
VIEW_AS_COMPLEX = Op("view_as_complex", "x", _infer_as_complex, None, {"x": lambda g: view_as_real(g)})
FULL_PAIRS = factory(
    "full_pairs", "real imag", lambda out, real, imag: where(position(out.shape, len(out.shape) - 1).eq(0), real, imag)
)


def view_as_real(input: Tensor) -> Tensor:
    """A complex tensor's memory as floats, with a new last dimension for the real and the imaginary part."""
    return apply(VIEW_AS_REAL, (input,))


def view_as_complex(input: Tensor) -> Tensor:
    """The memory of floats as complex numbers. The last dimension holds the real and the imaginary part."""
    view: Tensor = apply(VIEW_AS_COMPLEX, (input,))
    if view._offset % view.itemsize:
        raise RuntimeError(f"view_as_complex: the storage offset must be even, not {input.storage_offset()}")
    return view


def as_complex(pairs: Tensor) -> Tensor:
    """`view_as_complex`, of a copy if the pairs lie apart."""
    can_view = _lies_in_pairs(pairs._spec) and not pairs._offset % (2 * pairs._spec.dtype.itemsize)
    return apply(VIEW_AS_COMPLEX, (pairs if can_view else apply(CONTIGUOUS, (pairs,)),))


def result_from(pairs: Tensor) -> Tensor:
    """A complex op's result, from new pairs that nobody else will see. So it does not count as a view of them."""
    result = as_complex(pairs)
    result._view = None
    return result


def filled(value: Any, spec: Spec) -> Tensor:
    """The pairs of a complex tensor that holds one number throughout."""
    return apply(FULL_PAIRS, (float(value.real), float(value.imag)), (as_pairs(spec),))


def pairs_of(x: Any, kind: dtype, place: device) -> Tensor:
    """A tensor or a number, as the pairs of a complex dtype. A number is put on this device."""
    if not isinstance(x, Tensor):
        return filled(x, make_spec((), kind, place))
    return view_as_real(x if x._spec.dtype is kind else x.to(kind))


@remembered
def _promoted(default: dtype, place: device, *specs: Spec) -> tuple[dtype, device]:
    """The default dtype decides what a number counts as."""
    return result_dtype(*specs), next((spec.device for spec in specs if not spec.is_number), place)


def promoted_pairs(*operands: Any, place: device = CPU) -> list[Tensor]:
    """The operands of a pointwise op, as pairs of the dtype that they promote to."""
    specs = [x._spec if isinstance(x, Tensor) else spec_of("complex", x) for x in operands]
    kind, place = _promoted(dtypes.default, place, *specs)
    return [pairs_of(x, kind, place) for x in operands]


def require_one_dtype(op: Op, *operands: Any) -> None:
    """For an op that does not promote its tensors."""
    if len(names := dict.fromkeys(x.dtype.name for x in operands if isinstance(x, Tensor))) > 1:
        raise RuntimeError(f"{op.name}: the dtypes must be the same, not {' and '.join(names)}")


def real(input: Tensor) -> Tensor:
    """A view of the real parts. A tensor that is not complex comes back as it is."""
    return view_as_real(input)[..., 0] if require_tensor("real", input).dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    if not require_tensor("imag", input).dtype.is_complex:
        raise RuntimeError(f"imag: needs a complex tensor, not {input.dtype.name}")
    return view_as_real(input)[..., 1]


def _common_shape(op: str, **parts: Tensor) -> tuple[int, ...]:
    first, second = (require_tensor(op, x, name) for name, x in parts.items())
    if first.dtype not in _PARTS or first.dtype is not second.dtype:
        raise RuntimeError(f"{op}: needs two tensors of float16, of float32 or of float64, got {first} and {second}")
    try:
        return broadcast(first, second)
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None


@takes_out
def complex(real: Tensor, imag: Tensor) -> Tensor:
    """`real + 1j * imag`, for two floating-point tensors of one dtype."""
    shape = _common_shape("complex", real=real, imag=imag)
    return result_from(stack([real.expand(shape), imag.expand(shape)], -1))


@takes_out
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """The complex numbers with these magnitudes and angles."""
    _common_shape("polar", abs=abs, angle=angle)
    return complex(abs * angle.cos(), abs * angle.sin())
