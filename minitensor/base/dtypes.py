"""Element types, and how two of them combine."""

from __future__ import annotations

import functools
import math
from typing import Any

from minitensor.base import naming
from minitensor_kernels.dtypes import ITEMSIZE, is_float, limits


class dtype:
    """The type of a tensor's elements. There is one object for each, such as `minitensor.float32`."""

    __slots__ = (
        "_category", "has_kernels", "is_complex", "is_differentiable", "is_floating_point", "is_signed", "itemsize",
        "name",
    )  # fmt: skip

    def __init__(self, name: str, itemsize: int, has_kernels: bool = False) -> None:
        self.name, self.itemsize, self.has_kernels = name, itemsize, has_kernels
        self.is_floating_point, self.is_complex = is_float(name), name.startswith("complex")
        self.is_signed = not name.startswith(("bool", "uint", "float8_e8m0"))
        self._category = 3 if self.is_complex else 2 if self.is_floating_point else int(name != "bool")
        self.is_differentiable = self.is_complex or (self.is_floating_point and has_kernels)

    def to_real(self) -> dtype:
        """The dtype of a complex number's parts. Any other dtype is its own."""
        return _PARTS.get(self, self)

    def to_complex(self) -> dtype:
        """The smallest complex dtype that holds these floating-point values."""
        if self not in _COMPLEX:
            raise RuntimeError(f"to_complex: {self.name} has no complex counterpart")
        return _COMPLEX[self]

    def __repr__(self) -> str:
        return naming.qualified(self.name)

    def __reduce__(self) -> tuple[object, ...]:
        return named, (self.name,)


# Those that kernels compute with.
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
BY_NAME = {name: dtype(name, ITEMSIZE[name], has_kernels=True) for name in _NAMES}
bool_, uint8, int8, int16, int32, int64, float16, bfloat16, float32, float64 = BY_NAME.values()
_OLD_NAMES = "Bool", "Byte", "Char", "Short", "Int", "Long", "Half", "BFloat16", "Float", "Double"
OLD_NAMES = dict(zip(BY_NAME.values(), _OLD_NAMES, strict=True))  # as in PyTorch's FloatTensor and FloatStorage

# Pairs of floats, on which every op is made of real ones.
complex32, complex64, complex128 = (dtype(f"complex{bits}", bits // 8) for bits in (32, 64, 128))
_PARTS = {complex32: float16, complex64: float32, complex128: float64}
_COMPLEX = {**{part: kind for kind, part in _PARTS.items()}, **{kind: kind for kind in _PARTS}, bfloat16: complex64}

# Tensors of these can be held, viewed, copied and saved, but not computed with.
uint16, uint32, uint64 = _UNSIGNED = tuple(dtype(f"uint{bits}", bits // 8) for bits in (16, 32, 64))
float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu = _FLOAT8 = tuple(
    dtype(f"float8_{layout}", 1) for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
float4_e2m1fn_x2 = dtype("float4_e2m1fn_x2", 1)

ALL = BY_NAME | {kind.name: kind for kind in (*_PARTS, *_UNSIGNED, *_FLOAT8, float4_e2m1fn_x2)}

_OF_PYTHON: dict[type, dtype] = {bool: bool_, int: int64, float: float64, complex: complex128}

default = float32


def get_default_dtype() -> dtype:
    """The dtype of Python floats and of new floating-point tensors, at first float32."""
    return default


def from_python(given: Any) -> Any:
    """The dtype that `bool`, `int`, `float` or `complex` stands for. Anything else comes back as it is."""
    return _OF_PYTHON.get(given, given) if type(given) is type else given


# The step from 1 to the next number, the least normal number, and the greatest.
_FLOAT_LIMITS = {
    float16: (2.0**-10, 2.0**-14, 65504.0),
    bfloat16: (2.0**-7, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    float32: (2.0**-23, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    float64: (2.0**-52, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
    float8_e4m3fn: (2.0**-3, 2.0**-6, 448.0),
    float8_e4m3fnuz: (2.0**-3, 2.0**-7, 240.0),
    float8_e5m2: (2.0**-2, 2.0**-14, 57344.0),
    float8_e5m2fnuz: (2.0**-3, 2.0**-15, 57344.0),  # PyTorch reports half of the true step
    float8_e8m0fnu: (1.0, 2.0**-127, 2.0**127),
}


class finfo:
    """The limits of a floating-point dtype, or of a complex one's parts. `eps` is the step from 1 to the next."""

    __slots__ = ("bits", "dtype", "eps", "max", "min", "resolution", "smallest_normal", "tiny")

    def __init__(self, type: dtype | None = None) -> None:
        type = default if type is None else from_python(type)
        if not isinstance(type, dtype) or (type := type.to_real()) not in _FLOAT_LIMITS:
            raise TypeError(f"finfo: expected a floating-point dtype, not {type!r}")
        self.dtype, self.bits = type.name, 8 * type.itemsize
        self.eps, self.tiny, self.max = _FLOAT_LIMITS[type]
        self.min = -self.max if type.is_signed else self.tiny
        self.smallest_normal = self.tiny
        self.resolution = 10.0 ** math.ceil(math.log10(self.eps))

    def __repr__(self) -> str:
        names = ("resolution", "min", "max", "eps", "smallest_normal", "tiny")
        return f"finfo({', '.join(f'{name}={getattr(self, name):g}' for name in names)}, dtype={self.dtype})"


class iinfo:
    """The limits of an integer dtype."""

    __slots__ = ("bits", "dtype", "max", "min")

    def __init__(self, type: dtype) -> None:
        type = from_python(type)
        if not isinstance(type, dtype) or type._category != 1:
            raise TypeError(f"iinfo: expected an integer dtype, not {type!r}")
        self.dtype, self.bits = type.name, 8 * type.itemsize
        self.min, self.max = limits(type.name)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"


def named(name: str) -> dtype:
    """Pickles refer to this function, so it keeps its place and name."""
    if name not in ALL:
        raise TypeError(f"{name} is not a dtype of minitensor, which has {', '.join(ALL)}")
    return ALL[name]


def checked(op: str, given: dtype | None, default: dtype) -> dtype:
    if given is not None and not isinstance(given := from_python(given), dtype):
        raise TypeError(f"{op}: dtype must be one of minitensor's, such as minitensor.float32, not {given!r}")
    return given or default


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The smallest dtype of the higher category that is as wide as both."""
    type1, type2 = from_python(type1), from_python(type2)
    if type1 is type2:
        return type1
    if type1.is_complex or type2.is_complex:
        return promote_types(type1.to_real(), type2.to_real()).to_complex()
    if {type1, type2} == {uint8, int8}:
        return int16
    if {type1, type2} == {float16, bfloat16}:
        return float32
    lower, higher = sorted((type1, type2), key=lambda kind: (kind._category, kind.itemsize))
    if not (higher.has_kernels and (lower.has_kernels or lower._category < higher._category)):
        raise RuntimeError(f"{type1.name} and {type2.name} have no common dtype; convert one with to()")
    return higher


@functools.cache
def largest_float(kind: dtype) -> float:
    return finfo(kind).max


def widened(kind: dtype) -> dtype:
    """The dtype that arithmetic is done in: float32 for half precision, and otherwise the dtype itself."""
    return float32 if kind is float16 or kind is bfloat16 else kind


def can_cast(from_: dtype, to: dtype) -> bool:
    """Whether a result may be stored as `to`: complex to real, float to integer and integer to bool all lose."""
    return from_._category <= to._category
