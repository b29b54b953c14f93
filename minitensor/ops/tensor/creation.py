"""New tensors, from data or from a shape."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from minitensor.base import devices, dtypes, layouts, mode
from minitensor.base.devices import CPU
from minitensor.base.dtypes import dtype
from minitensor.base.memory_formats import Format, wants_row_major
from minitensor.base.op import Op
from minitensor.base.remembering import remembered
from minitensor.base.spec import MAX_DIMS, Spec, integer, integers, make_spec, number_dtype
from minitensor.core import exchange, sharing
from minitensor.core.apply import apply
from minitensor.core.batching import batched_like
from minitensor.core.history import requires_grad_
from minitensor.core.storage import memory_of
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.common.arguments import spread_or_named
from minitensor.ops.common.destinations import stored
from minitensor.ops.common.pointwise import Number, as_complex_number, as_number, spec_of
from minitensor.ops.tensor.copies import check_fits, pinned_empty
from minitensor.vm.executor import prepared
from minitensor_kernels import layout
from minitensor_kernels.expression import Buffer, Expr, position, where
from minitensor_kernels.plan import Plan

Shape = int | Sequence[int]

_MOST_LISTED = 2**30
_LISTS = list, tuple


class Options(TypedDict, total=False):
    """The keywords of every factory."""

    dtype: dtype | None
    device: devices.DeviceLike | None
    requires_grad: bool
    pin_memory: bool
    memory_format: Format
    layout: layouts.layout | None
    out: Tensor | None


def factory(name: str, inputs: str, formula: Callable[..., Expr] | None) -> Op:
    """The record of an op that fills a new tensor with `formula(out, *numbers)`. Its attribute is the result's spec."""

    def kernel(plan: Plan, out: Buffer, *operands_and_spec: Any) -> None:
        if formula:
            plan.map({out: formula(out, *operands_and_spec[:-1])})

    return Op(
        name, inputs, lambda *specs: specs[-1], kernel,
        attrs="spec", numbers=inputs, ends_in_map=bool(formula), only_moves=not formula,
    )  # fmt: skip


def _evenly_spaced(out: Buffer, start: Expr, step: Expr, end: Expr) -> Expr:
    """The last value is exact."""
    place = position(out.shape)
    return where(place.eq(max(out.numel - 1, 1)), end, start + place.to(step.dtype) * step)


EMPTY = factory("empty", "", None)
FULL = factory("full", "value", lambda out, value: value)
ARANGE = factory("arange", "start step", lambda out, start, step: start + position(out.shape).to(step.dtype) * step)
LINSPACE = factory("linspace", "start step end", _evenly_spaced)
EYE = factory("eye", "", lambda out: position(out.shape, 0).eq(position(out.shape, 1)))


def requested_spec(op: str, size: Any, default: dtype, options: Options, like: Spec | None = None) -> Spec:
    if not options:
        home = like.device if like else CPU if devices.defaults.get()[-1] is None else get_default_device()
        return _spec_for(op, size, default, None, home, None, like)
    if not Options.__optional_keys__.issuperset(options):
        unknown = options.keys() - Options.__optional_keys__
        raise TypeError(f"{op}() got an unexpected keyword argument {unknown.pop()!r}")
    if "layout" in options:
        layouts.require_strided(op, options["layout"])
    if (out := options.get("out")) is not None:
        default, like = require_tensor(op, out, "out").dtype, out._spec
    if (given := options.get("device")) is not CPU:
        home = like.device if like else CPU if devices.defaults.get()[-1] is None else get_default_device()
        given = home if given is None and home is CPU else devices.resolve(given, home)
    return _spec_for(op, size, default, options.get("dtype"), given, options.get("memory_format"), like)


@remembered
def _spec_for(
    op: str, size: Any, default: dtype, kind: Any, device: devices.device, memory_format: Format, like: Spec | None
) -> Spec:
    shape, kind = integers(op, "size", size), dtypes.checked(op, kind, default)
    is_row_major = wants_row_major(op, memory_format, len(shape))
    order = like.dense_order() if like and like.shape == shape and not is_row_major else None
    try:
        return make_spec(shape, kind, device, order and layout.dense_strides(shape, order))
    except RuntimeError as error:
        raise RuntimeError(f"{op}: {error}") from None


@remembered
def _spec_on_cpu(op: str, kind: dtype, *sizes: Shape) -> Spec:
    return _spec_for(op, sizes, kind, None, CPU, None, None)


def sized_spec(op: str, sizes: tuple[Shape, ...], size: Shape | None, options: Options) -> Spec:
    if size is None and not options and devices.defaults.get()[-1] is None:
        return _spec_on_cpu(op, dtypes.default, *sizes)
    return requested_spec(op, spread_or_named(op, sizes, size), dtypes.default, options)


def spec_like(op: str, input: Tensor, options: Options) -> Spec:
    spec = require_tensor(op, input)
    if not options and spec.is_contiguous:
        return spec.like()
    return requested_spec(op, [*spec.shape], spec.dtype, options, spec)


def finished(op: str, made: Tensor, options: Options) -> Tensor:
    """A new tensor, after the options that its spec does not cover."""
    if options.get("out") is not None:
        made = stored(op, options["out"], made)
    if options.get("pin_memory"):
        pinned = pinned_empty(op, made._spec)
        memory_of(pinned._storage.vm)[:] = memory_of(made._storage.make_row_major())[: made._spec.extent]
        made = pinned
    return requires_grad_(made) if options.get("requires_grad") else made


def create(op: Op, inputs: Sequence[Any], spec: Spec, options: Options) -> Tensor:
    result: Tensor = apply(op, inputs, (spec,))
    return finished(op.name, result, options) if options else result


def _of_size(name: str, op: Op, inputs: tuple[int, ...], sizes: Any, size: Shape | None, options: Options) -> Tensor:
    if size is None and not options and devices.defaults.get()[-1] is None:
        return apply(op, inputs, (_spec_on_cpu(name, dtypes.default, *sizes),))
    return create(op, inputs, sized_spec(name, sizes, size, options), options)


def _filled(op: str, spec: Spec, value: Any, options: Options) -> Tensor:
    value = as_complex_number(op, value)
    check_fits(op, value, spec.dtype)
    return create(FULL, (value,), spec, options)


def empty(*sizes: Shape, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor whose memory is not initialised."""
    return _of_size("empty", EMPTY, (), sizes, size, options)


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """An uninitialised tensor with just these strides."""
    spec = requested_spec("empty_strided", size, dtypes.default, options)
    try:
        spec = spec.viewed(spec.shape, integers("empty_strided", "stride", stride))
    except RuntimeError as error:
        raise RuntimeError(f"empty_strided: {error}") from None
    return create(EMPTY, (), spec, options)


def zeros(*sizes: Shape, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros. The sizes may come one by one, or as a sequence."""
    return _of_size("zeros", FULL, (0,), sizes, size, options)


def ones(*sizes: Shape, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones. The sizes may come one by one, or as a sequence."""
    return _of_size("ones", FULL, (1,), sizes, size, options)


def full(size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value, whose type also picks the default dtype."""
    value = as_complex_number("full", fill_value)
    default = number_dtype(spec_of("full", value).dtype)
    return _filled("full", requested_spec("full", size, default, options), value, options)


def scalar_tensor(s: Number, **options: Unpack[Options]) -> Tensor:
    """A 0-dim tensor. Its dtype is the default one, whatever the type of the number."""
    return _filled("scalar_tensor", requested_spec("scalar_tensor", [], dtypes.default, options), s, options)


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """An uninitialised tensor of the input's shape, and by default of its dtype and device."""
    return batched_like(input, create(EMPTY, (), spec_like("empty_like", input, options), options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Zeros in the input's shape, and by default of its dtype and device."""
    return batched_like(input, create(FULL, (0,), spec_like("zeros_like", input, options), options))


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Ones in the input's shape, and by default of its dtype and device."""
    return batched_like(input, create(FULL, (1,), spec_like("ones_like", input, options), options))


def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """`fill_value` throughout the input's shape, and by default of its dtype and device."""
    return batched_like(input, _filled("full_like", spec_like("full_like", input, options), fill_value, options))


def _inherited(source: Tensor, options: Options) -> Options:
    spec = source._spec
    device = devices.resolve(options["device"], spec.device) if "device" in options else spec.device
    return {**options, "dtype": options.get("dtype") or spec.dtype, "device": device}


def _new(name: str, op: Op, inputs: tuple[int, ...], like: Tensor, sizes: Any, size: Any, options: Options) -> Tensor:
    if options or size is not None:
        spec = sized_spec(name, sizes, size, _inherited(like, options))
    else:
        spec = _spec_for(name, sizes, like._spec.dtype, None, like._spec.device, None, None)
    return batched_like(like, create(op, inputs, spec, options))


def new_empty(self: Tensor, *sizes: Shape, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """This and the other `new_` methods take their dtype and device from the tensor."""
    return _new("empty", EMPTY, (), self, sizes, size, options)


def new_empty_strided(self: Tensor, size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """`empty_strided`, with this tensor's dtype and device as the defaults."""
    return batched_like(self, empty_strided(size, stride, **_inherited(self, options)))


def new_zeros(self: Tensor, *sizes: Shape, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """`zeros`, with this tensor's dtype and device as the defaults."""
    return _new("zeros", FULL, (0,), self, sizes, size, options)


def new_ones(self: Tensor, *sizes: Shape, size: Shape | None = None, **options: Unpack[Options]) -> Tensor:
    """`ones`, with this tensor's dtype and device as the defaults."""
    return _new("ones", FULL, (1,), self, sizes, size, options)


def new_full(self: Tensor, size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """`full`, with this tensor's dtype and device as the defaults."""
    if options:
        spec = requested_spec("full", size, self._spec.dtype, _inherited(self, options))
    else:
        spec = _spec_for("full", size, self._spec.dtype, None, self._spec.device, None, None)
    return batched_like(self, _filled("full", spec, fill_value, options))


def new_tensor(self: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of `data`, with this tensor's dtype and device as the defaults."""
    return tensor(data, **_inherited(self, options))


def _not_bool(op: str, spec: Spec) -> Spec:
    if spec.dtype is dtypes.bool_:
        raise RuntimeError(f"{op}: not defined for bool")
    return spec


@remembered
def _steps(start: Number, end: Number, step: Number, drops_fractions: bool) -> tuple[Number, Number, int]:
    """The first value, the gap and the count. As in PyTorch, fractions go before the steps are counted."""
    bounds: Any = [as_number("arange", x) for x in (start, end, step)]
    if drops_fractions:
        bounds = [int(x) if math.isfinite(x) else x for x in bounds]
    whole = all(isinstance(x, int) for x in bounds)
    bounds = bounds if whole else [float(x) for x in bounds]
    first, last, gap = bounds
    if not 0 < abs(gap) < math.inf or not 0 <= (last - first) / gap < math.inf:
        raise RuntimeError(f"arange: steps of {gap} do not lead from {first} to {last}")
    return first, gap, layout.ceil_div(last - first, gap) if whole else math.ceil((last - first) / gap)


def arange(
    start: Number | None = None, end: Number | None = None, step: Number = 1, **options: Unpack[Options]
) -> Tensor:
    """`start`, `start + step` and so on, stopping short of `end`. A single argument is the end."""
    if end is None:
        start, end = None, start
    if end is None:
        raise TypeError("arange: the end is missing")
    first, gap, count = _steps(0 if start is None else start, end, step, options.get("dtype") in (dtypes.int64, int))
    spec = requested_spec("arange", count, dtypes.default if isinstance(gap, float) else dtypes.int64, options)
    return create(ARANGE, (first, gap), _not_bool("arange", spec), options)


def linspace(start: Number, end: Number, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced values, both ends included."""
    ends = as_complex_number("linspace", start), as_complex_number("linspace", end)
    default = dtypes.default.to_complex() if complex in map(type, ends) else dtypes.default
    spec = requested_spec("linspace", integer("linspace", "steps", steps), default, options)
    if spec.dtype.is_complex:
        line, part = empty(spec.shape, dtype=spec.dtype, device=spec.device), spec.dtype.to_real()
        line.real = linspace(ends[0].real, ends[1].real, steps, dtype=part, device=spec.device)
        line.imag = linspace(ends[0].imag, ends[1].imag, steps, dtype=part, device=spec.device)
        return finished("linspace", line, options)
    first, last = float(as_number("linspace", start)), float(as_number("linspace", end))
    if not spec.dtype.is_floating_point:
        first, last = math.modf(first)[1], math.modf(last)[1]
        check_fits("linspace", last if steps > 1 else 0, spec.dtype)
    return create(LINSPACE, (first, (last - first) / max(steps - 1, 1), last), _not_bool("linspace", spec), options)


def logspace(start: Number, end: Number, steps: int, base: float = 10.0, **options: Unpack[Options]) -> Tensor:
    """`base` to the power of each of `steps` evenly spaced values, both ends included."""
    spec = _not_bool(
        "logspace", requested_spec("logspace", integer("logspace", "steps", steps), dtypes.default, options)
    )
    if not spec.dtype.is_differentiable:  # as in PyTorch, the ends lose their fractions
        start, end = int(start), int(end)
    wide = dtypes.promote_types(spec.dtype, dtypes.float64)
    exponents = linspace(start, end, steps, dtype=wide, device=spec.device)
    return finished("logspace", (float(base) ** exponents).to(spec.dtype), options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Ones on the diagonal, and zeros elsewhere."""
    return create(EYE, (), requested_spec("eye", (n, n if m is None else m), dtypes.default, options), options)


def _check_size(data: Any) -> None:
    """Lists that hold one list many times over can stand for more values than could ever be visited."""
    shape: list[int] = []
    while isinstance(data, _LISTS) and data and len(shape) <= MAX_DIMS:
        shape.append(len(data))
        data = data[0]
    if len(shape) <= MAX_DIMS and math.prod(shape) > _MOST_LISTED:
        raise ValueError(f"tensor: lists of shape {shape} hold more than {_MOST_LISTED} values; use an array")


def _plain(data: Any, depth: int, kinds: set[Any]) -> Any:
    """Nested sequences with arrays in place of tensors. Notes the types or dtypes of the leaves in `kinds`."""
    if isinstance(data, _LISTS):
        if depth >= MAX_DIMS:
            raise ValueError(f"tensor: the data is nested more than {MAX_DIMS} deep")
        if (types := set(map(type, data))) <= _PYTHON_NUMBERS:
            kinds |= types
            return data
        return [_plain(item, depth + 1, kinds) for item in data]
    if type(data) in _PYTHON_NUMBERS:
        kinds.add(type(data))
        return data
    array = exchange.peek(data, np.copy) if isinstance(data, Tensor) else np.asarray(data)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"tensor: expected numbers, not {type(data).__name__} of {array.dtype}")
    kinds.add(data.dtype if isinstance(data, Tensor) else array.dtype)
    return array


_PYTHON_NUMBERS = frozenset((bool, int, float, complex))
_PYTHON_DTYPES: dict[type, dtype] = {kind: number_dtype(dtypes.from_python(kind)) for kind in _PYTHON_NUMBERS}


def set_default_dtype(d: dtype) -> None:
    """Choose the dtype of Python floats and of new floating-point tensors, for every thread."""
    if not isinstance(d, dtype) or not (d.is_floating_point and d.has_kernels):
        raise TypeError(f"set_default_dtype: expected a floating-point dtype, not {d!r}")
    dtypes.default = _PYTHON_DTYPES[float] = d
    _PYTHON_DTYPES[complex] = d.to_complex()
    prepared.clear()


def set_default_device(device: devices.DeviceLike | None) -> None:
    """Choose where this thread's new tensors go, outside any `with device(...)` block. None undoes it."""
    mode.side_effect("the default device cannot be set; use `with device(...)`")
    devices.defaults.set((None if device is None else devices.device(device), *devices.defaults.get()[1:]))


def get_default_device() -> devices.device:
    """Where a new tensor goes if it is given no device."""
    return devices.default() or CPU


def _is_cuda_array(data: Any) -> bool:
    return not isinstance(data, Tensor) and hasattr(data, "__cuda_array_interface__")


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of a number, an array, a tensor, or nested lists of those. Python floats take the default dtype."""
    kinds: set[Any] = set()
    like = None
    if isinstance(data, _LISTS):
        _check_size(data)
    elif isinstance(data := sharing.from_cuda_array(data) if _is_cuda_array(data) else data, Tensor):
        like = None if devices.default() else data._spec
        if data.is_meta:  # which has no values to pass through an array
            spec = requested_spec("tensor", (), data.dtype, options, like)
            return finished("tensor", data.detach().to(spec.device, spec.dtype, copy=True).contiguous(), options)
    data = _plain(data, 0, kinds)
    inferred = None if kinds else dtypes.default
    for kind in () if options.get("dtype") else kinds:
        if not isinstance(kind, dtype):
            kind = _PYTHON_DTYPES[kind] if type(kind) is type else exchange.dtype_of("tensor", kind)
        inferred = dtypes.promote_types(inferred, kind) if inferred else kind
    spec = requested_spec("tensor", (), inferred or dtypes.default, options, like)
    wanted = spec.dtype
    try:
        array = data if isinstance(data, np.ndarray) else exchange.as_carried(data, wanted)
    except OverflowError as error:
        raise RuntimeError(f"tensor: a value cannot be converted to {wanted.name} without overflow: {error}") from None
    except TypeError as error:
        raise TypeError(f"tensor: a value cannot be converted to {wanted.name}: {error}") from None
    except ValueError as error:
        raise ValueError(f"tensor: the data is not a regular grid of {wanted.name} values: {error}") from None
    made = exchange.copy_in(array, wanted, spec.device)
    return finished("tensor", made, options) if options else made


def as_tensor(data: Any, dtype: dtype | None = None, device: devices.DeviceLike | None = None) -> Tensor:
    """Like `tensor`, but keeps the memory of a tensor or an array, and a tensor's history, where it can."""
    device = devices.default() if device is None else device
    if _is_cuda_array(data):
        data = sharing.from_cuda_array(data)
    elif isinstance(data, np.ndarray) and data.dtype.name in exchange.SHARED:
        try:
            data = exchange.from_numpy(data)
        except ValueError:
            return tensor(data, dtype=dtype, device=device)
    return data.to(device=device, dtype=dtype) if isinstance(data, Tensor) else tensor(data, dtype=dtype, device=device)
