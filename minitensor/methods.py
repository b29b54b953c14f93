"""Gives `Tensor` its methods, which live in the layers above it.

They are written down as a class, so that editors and type checkers, which take it for Tensor's base, see the very
functions that run.
"""

from __future__ import annotations

import builtins
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minitensor.autograd import engine
from minitensor.base import dtypes, mode
from minitensor.base.devices import DeviceLike
from minitensor.base.op import Op
from minitensor.base.scope import missing
from minitensor.core import exchange, history, offload, pickling, printing, sharing
from minitensor.core.apply import apply
from minitensor.core.node import Node
from minitensor.core.tensor import Tensor
from minitensor.core.views import link_of
from minitensor.ops import draws, multinomial
from minitensor.ops.common.forms import cast_as_for
from minitensor.ops.common.pointwise import Operand
from minitensor.ops.complex import arithmetic as complex_ops
from minitensor.ops.complex import pairs, short_time, totals
from minitensor.ops.linalg import cholesky as cholesky_ops
from minitensor.ops.linalg import lu as lu_ops
from minitensor.ops.linalg import powers, ranks, spectra, systems, triangular
from minitensor.ops.linalg import qr as qr_ops
from minitensor.ops.math import (
    arithmetic,
    bessel,
    comparison,
    contractions,
    digits,
    gamma,
    incomplete_gamma,
    norms,
    reduction,
    scans,
    sorting,
    special,
    statistics,
    trigonometry,
    unary,
)
from minitensor.ops.math import matmul as products
from minitensor.ops.nn import activation
from minitensor.ops.nn import softmax as softmax_ops
from minitensor.ops.selection import (
    combining,
    diagonals,
    histograms,
    masking,
    places,
    rearranging,
    replacing,
    subscript,
)
from minitensor.ops.selection import unique as unique_ops
from minitensor.ops.tensor import buffers, copies, creation, indexing, lookup, reshaping, shaping, tensor_types, views
from minitensor.ops.tensor import scatter as scatter_ops

_OPERANDS = Tensor, float, int, complex, np.number, np.bool_, np.ndarray


def _operator(op: Op) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: apply(op, (self, other)) if isinstance(other, _OPERANDS) else NotImplemented


def _reflected(op: Op) -> Callable[[Any, Any], Tensor]:
    def reflected(self: Any, other: Any) -> Tensor:
        if isinstance(other, np.ndarray):  # or `array += tensor` would rebind the name, and leave the array as it was
            raise TypeError(
                f"{op.name}: cannot have a NumPy array on the left; use from_numpy(array) or tensor.numpy()"
            )
        return apply(op, (other, self)) if isinstance(other, _OPERANDS) else NotImplemented

    return reflected


_divide_other = _reflected(arithmetic.DIV)


def _out_of_scope(name: str) -> property:
    def refuse(self: Any) -> Any:
        """Belongs to OneFlow's global tensors, which are out of scope, so it raises AttributeError."""
        raise missing("a tensor", name)

    return property(refuse)


def _operators(op: Op, in_place: Op) -> tuple[Callable[[Any, Any], Tensor], ...]:
    return _operator(op), _reflected(op), _operator(in_place)


def _cast(dtype: dtypes.dtype) -> Callable[..., Tensor]:
    return lambda self, *, memory_format=None: copies.to(self, dtype, memory_format=memory_format)


class TensorMethods:
    def __init__(self: Any, *args: Any, device: DeviceLike | None = None) -> None:
        """The old way to make float tensors: `Tensor(2, 3)` is uninitialised, and `Tensor([2, 3])` holds data."""
        made = tensor_types.from_sizes_or_data(args, dtypes.default, device)
        self._spec, self._storage, self._offset = made._spec, made._storage, 0
        self._edge = self._view = self._grad = None

    @property
    def requires_grad(self: Any) -> builtins.bool:
        """Whether backward computes a gradient for this tensor."""
        return history.requires_grad(self)

    @requires_grad.setter
    def requires_grad(self: Any, value: builtins.bool) -> None:
        history.requires_grad_(self, value)

    @property
    def grad(self: Any) -> Tensor | None:
        """The sum of the gradients that backward has found for a leaf."""
        if self._grad is None and (node := history.grad_fn(self)) and not node.keepers:
            warnings.warn("grad: backward fills it only for a leaf tensor, or after retain_grad()", stacklevel=2)
        return mode.current().interceptor.grad_of(self)

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        history.set_grad(self, value)

    @property
    def data(self: Any) -> Tensor:
        """Reads as `detach()`. Assigning to it points this tensor at other memory, and keeps its identity."""
        return history.detach(self)

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        history.set_data(self, value)

    @property
    def grad_fn(self: Any) -> Node | None:
        """The step that computed this tensor, or None for a leaf."""
        return history.grad_fn(self)

    @property
    def is_leaf(self: Any) -> builtins.bool:
        """Whether no recorded op made this tensor, so that it has no `grad_fn`."""
        return history.grad_fn(self) is None

    @property
    def _base(self: Any) -> Tensor | None:
        link = link_of(self)
        return link.base if link else None

    @property
    def T(self: Any) -> Tensor:
        """The dimensions in reverse order."""
        return views.permute(self, range(self.ndim - 1, -1, -1))

    @property
    def mT(self: Any) -> Tensor:
        """The last two dimensions swapped."""
        return views.transpose(self, -2, -1)

    @property
    def H(self: Any) -> Tensor:
        """The conjugate transpose of a matrix."""
        if self.ndim not in (0, 2):
            raise RuntimeError(f"H: expected a matrix, got shape {list(self.shape)}; mH takes a batch of them")
        return complex_ops.conj(self).T

    @property
    def mH(self: Any) -> Tensor:
        """The conjugate, with the last two dimensions swapped."""
        return complex_ops.adjoint(self)

    @property
    def real(self: Any) -> Tensor:
        """A view of the real parts. Assigning to it overwrites them."""
        return pairs.real(self)

    @real.setter
    def real(self: Any, value: Operand) -> None:
        pairs.real(self)[...] = value

    @property
    def imag(self: Any) -> Tensor:
        """A view of the imaginary parts. Assigning to it overwrites them."""
        return pairs.imag(self)

    @imag.setter
    def imag(self: Any, value: Operand) -> None:
        pairs.imag(self)[...] = value

    def backward(
        self: Any,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Add this tensor's gradient to the `grad` of every leaf behind it. See `autograd.backward`."""
        engine.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def offload(self: Any) -> Tensor:
        """Move the storage's bytes to pinned memory, or from the CPU to a temporary file, until `load()`."""
        offload.offload([self])
        return self

    def load(self: Any) -> Tensor:
        """Bring an offloaded storage back."""
        offload.load([self])
        return self

    def is_offloaded(self: Any) -> builtins.bool:
        """Whether `offload()` has moved the storage away, and `load()` has not yet brought it back."""
        return offload.is_offloaded([self])

    def where(self: Any, condition: Tensor, other: Operand) -> Tensor:
        """This tensor's elements where `condition` holds, and `other`'s elsewhere."""
        return comparison.where(condition, self, other)

    def __bool__(self: Any) -> builtins.bool:
        if self._spec.numel != 1:
            raise RuntimeError(f"the truth of a tensor of shape {list(self.shape)} is ambiguous; use any() or all()")
        return builtins.bool(exchange.item(self))

    def __float__(self: Any) -> builtins.float:
        return builtins.float(exchange.item(self))

    def __complex__(self: Any) -> complex:
        return complex(exchange.item(self))

    def __int__(self: Any) -> builtins.int:
        return builtins.int(exchange.item(self))

    def __index__(self: Any) -> builtins.int:
        if not dtypes.can_cast(self._spec.dtype, dtypes.int64) or self._spec.numel != 1:
            raise TypeError(f"only an integer tensor of one element can be an index, not {self._spec}")
        return builtins.int(exchange.item(self))

    def __contains__(self: Any, element: Operand) -> builtins.bool:
        return builtins.bool(comparison.eq(self, element).any())

    def __pos__(self: Any) -> Tensor:
        return self

    def __pow__(self: Any, exponent: Operand) -> Tensor:
        return arithmetic.pow(self, exponent) if isinstance(exponent, _OPERANDS) else NotImplemented

    __ipow__ = arithmetic.pow_

    def __rtruediv__(self: Any, other: Operand) -> Tensor:
        """A reciprocal overflows half precision easily, so autocast treats this as one."""
        return _divide_other(self if mode.current().autocast is None else cast_as_for(unary.RECIPROCAL, self)[0], other)

    __rpow__ = _reflected(arithmetic.POW)
    __add__, __radd__, __iadd__ = _operators(arithmetic.ADD, arithmetic.ADD_)
    __sub__, __rsub__, __isub__ = _operators(arithmetic.SUB, arithmetic.SUB_)
    __mul__, __rmul__, __imul__ = _operators(arithmetic.MUL, arithmetic.MUL_)
    __truediv__, __itruediv__ = _operator(arithmetic.DIV), _operator(arithmetic.DIV_)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(arithmetic.FLOOR_DIVIDE, arithmetic.FLOOR_DIVIDE_)
    __mod__, __rmod__, __imod__ = _operators(arithmetic.REMAINDER, arithmetic.REMAINDER_)
    __and__, __rand__, __iand__ = _operators(comparison.BITWISE_AND, comparison.BITWISE_AND_)
    __or__, __ror__, __ior__ = _operators(comparison.BITWISE_OR, comparison.BITWISE_OR_)
    __xor__, __rxor__, __ixor__ = _operators(comparison.BITWISE_XOR, comparison.BITWISE_XOR_)
    __lshift__, __rlshift__, __ilshift__ = _operators(comparison.LEFT_SHIFT, comparison.LEFT_SHIFT_)
    __rshift__, __rrshift__, __irshift__ = _operators(comparison.RIGHT_SHIFT, comparison.RIGHT_SHIFT_)
    __matmul__, __rmatmul__ = _operator(products.MATMUL), _reflected(products.MATMUL)
    __eq__, __ne__ = _operator(comparison.EQ), _operator(comparison.NE)  # type: ignore[assignment]
    __lt__, __le__ = _operator(comparison.LT), _operator(comparison.LE)
    __gt__, __ge__ = _operator(comparison.GT), _operator(comparison.GE)
    __neg__ = unary.neg
    __abs__ = unary.abs
    __invert__ = comparison.bitwise_not
    __getitem__ = subscript.getitem
    __setitem__ = subscript.setitem
    __iter__ = subscript.iterate
    __repr__ = printing.describe
    __format__ = printing.format_tensor
    __reduce__ = pickling.reduce
    __deepcopy__ = pickling.deepcopy
    to_global, to_local, placement, sbp = map(_out_of_scope, ("to_global", "to_local", "placement", "sbp"))
    __array__ = exchange.as_array
    __array_priority__ = 1000  # so that `np.float32(2) * tensor` is ours to answer
    __dlpack__ = sharing.export_dlpack
    __dlpack_device__ = sharing.dlpack_device
    __cuda_array_interface__ = property(sharing.cuda_array_interface)

    detach = history.detach
    detach_ = history.detach_
    register_hook = history.register_hook
    register_post_accumulate_grad_hook = history.register_post_accumulate_grad_hook
    requires_grad_ = history.requires_grad_
    retain_grad = history.retain_grad

    item = exchange.item
    numpy = exchange.to_numpy
    tolist = exchange.tolist

    bool = _cast(dtypes.bool_)
    byte = _cast(dtypes.uint8)
    char = _cast(dtypes.int8)
    short = _cast(dtypes.int16)
    int = _cast(dtypes.int32)
    long = _cast(dtypes.int64)
    half = _cast(dtypes.float16)
    bfloat16 = _cast(dtypes.bfloat16)
    float = _cast(dtypes.float32)
    double = _cast(dtypes.float64)
    chalf = _cast(dtypes.complex32)
    cfloat = _cast(dtypes.complex64)
    cdouble = _cast(dtypes.complex128)

    hardshrink = activation.hardshrink
    prelu = activation.prelu
    relu = activation.relu
    relu_ = activation.relu_

    add = arithmetic.add
    add_ = arithmetic.add_
    addcdiv = arithmetic.addcdiv
    addcdiv_ = arithmetic.addcdiv_
    addcmul = arithmetic.addcmul
    addcmul_ = arithmetic.addcmul_
    clamp = arithmetic.clamp
    clamp_ = arithmetic.clamp_
    clamp_max = arithmetic.clamp_max
    clamp_max_ = arithmetic.clamp_max_
    clamp_min = arithmetic.clamp_min
    clamp_min_ = arithmetic.clamp_min_
    copysign = arithmetic.copysign
    copysign_ = arithmetic.copysign_
    div = arithmetic.div
    div_ = arithmetic.div_
    float_power = arithmetic.float_power
    float_power_ = arithmetic.float_power_
    floor_divide = arithmetic.floor_divide
    floor_divide_ = arithmetic.floor_divide_
    fmax = arithmetic.fmax
    fmin = arithmetic.fmin
    fmod = arithmetic.fmod
    fmod_ = arithmetic.fmod_
    lerp = arithmetic.lerp
    lerp_ = arithmetic.lerp_
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    mul = arithmetic.mul
    mul_ = arithmetic.mul_
    pow = arithmetic.pow
    pow_ = arithmetic.pow_
    remainder = arithmetic.remainder
    remainder_ = arithmetic.remainder_
    square = arithmetic.square
    square_ = arithmetic.square_
    sub = arithmetic.sub
    sub_ = arithmetic.sub_
    true_divide = arithmetic.true_divide
    true_divide_ = arithmetic.true_divide_

    allclose = comparison.allclose
    bitwise_and = comparison.bitwise_and
    bitwise_and_ = comparison.bitwise_and_
    bitwise_left_shift = comparison.bitwise_left_shift
    bitwise_left_shift_ = comparison.bitwise_left_shift_
    bitwise_not = comparison.bitwise_not
    bitwise_not_ = comparison.bitwise_not_
    bitwise_or = comparison.bitwise_or
    bitwise_or_ = comparison.bitwise_or_
    bitwise_right_shift = comparison.bitwise_right_shift
    bitwise_right_shift_ = comparison.bitwise_right_shift_
    bitwise_xor = comparison.bitwise_xor
    bitwise_xor_ = comparison.bitwise_xor_
    eq = comparison.eq
    eq_ = comparison.eq_
    equal = comparison.equal
    ge = comparison.ge
    ge_ = comparison.ge_
    gt = comparison.gt
    gt_ = comparison.gt_
    heaviside = comparison.heaviside
    heaviside_ = comparison.heaviside_
    is_nonzero = comparison.is_nonzero
    is_same_size = comparison.is_same_size
    isclose = comparison.isclose
    isfinite = comparison.isfinite
    isinf = comparison.isinf
    isnan = comparison.isnan
    isneginf = comparison.isneginf
    isposinf = comparison.isposinf
    le = comparison.le
    le_ = comparison.le_
    logical_and = comparison.logical_and
    logical_and_ = comparison.logical_and_
    logical_not = comparison.logical_not
    logical_not_ = comparison.logical_not_
    logical_or = comparison.logical_or
    logical_or_ = comparison.logical_or_
    logical_xor = comparison.logical_xor
    logical_xor_ = comparison.logical_xor_
    lt = comparison.lt
    lt_ = comparison.lt_
    masked_fill = comparison.masked_fill
    masked_fill_ = comparison.masked_fill_
    ne = comparison.ne
    ne_ = comparison.ne_

    addbmm = contractions.addbmm
    addbmm_ = contractions.addbmm_
    addmm = contractions.addmm
    addmm_ = contractions.addmm_
    addmv = contractions.addmv
    addmv_ = contractions.addmv_
    addr = contractions.addr
    addr_ = contractions.addr_
    baddbmm = contractions.baddbmm
    baddbmm_ = contractions.baddbmm_
    cross = contractions.cross
    inner = contractions.inner
    kron = contractions.kron
    mv = contractions.mv
    outer = contractions.outer

    clone = copies.clone
    contiguous = copies.contiguous
    copy_ = copies.copy_
    cpu = copies.cpu
    cuda = copies.cuda
    fill_ = copies.fill_
    is_complex = copies.is_complex
    is_pinned = copies.is_pinned
    pin_memory = copies.pin_memory
    to = copies.to
    type_as = copies.type_as
    zero_ = copies.zero_

    new_empty = creation.new_empty
    new_empty_strided = creation.new_empty_strided
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_zeros = creation.new_zeros

    diag = diagonals.diag
    diag_embed = diagonals.diag_embed
    diagflat = diagonals.diagflat
    diagonal = diagonals.diagonal
    fill_diagonal_ = diagonals.fill_diagonal_
    trace = diagonals.trace
    tril = diagonals.tril
    tril_ = diagonals.tril_
    triu = diagonals.triu
    triu_ = diagonals.triu_

    gather = indexing.gather
    index_select = lookup.index_select
    narrow = indexing.narrow
    select = indexing.select
    unbind = indexing.unbind

    index_add = lookup.index_add
    index_add_ = lookup.index_add_
    index_copy = lookup.index_copy
    index_copy_ = lookup.index_copy_
    index_fill = lookup.index_fill
    index_fill_ = lookup.index_fill_
    take = lookup.take
    take_along_dim = lookup.take_along_dim

    argwhere = masking.argwhere
    masked_scatter = masking.masked_scatter
    masked_scatter_ = masking.masked_scatter_
    masked_select = masking.masked_select
    nonzero = masking.nonzero

    dist = norms.dist
    norm = norms.norm
    renorm = norms.renorm
    renorm_ = norms.renorm_

    bmm = products.bmm
    dot = products.dot
    matmul = products.matmul
    mm = products.mm

    bernoulli = draws.bernoulli
    bernoulli_ = draws.bernoulli_
    cauchy_ = draws.cauchy_
    exponential_ = draws.exponential_
    geometric_ = draws.geometric_
    log_normal_ = draws.log_normal_
    multinomial = multinomial.multinomial
    normal_ = draws.normal_
    random_ = draws.random_
    uniform_ = draws.uniform_

    diff = rearranging.diff
    flip = rearranging.flip
    fliplr = rearranging.fliplr
    flipud = rearranging.flipud
    repeat = rearranging.repeat
    repeat_interleave = rearranging.repeat_interleave
    roll = rearranging.roll
    rot90 = rearranging.rot90
    tile = rearranging.tile

    all = reduction.all
    amax = reduction.amax
    amin = reduction.amin
    any = reduction.any
    mean = reduction.mean
    prod = reduction.prod
    std = reduction.std
    sum = reduction.sum
    sum_to_size = reduction.sum_to_size
    var = reduction.var

    cummax = scans.cummax
    cummin = scans.cummin
    cumprod = scans.cumprod
    cumprod_ = scans.cumprod_
    cumsum = scans.cumsum
    cumsum_ = scans.cumsum_
    logcumsumexp = scans.logcumsumexp

    scatter = scatter_ops.scatter
    scatter_ = scatter_ops.scatter_
    scatter_add = scatter_ops.scatter_add
    scatter_add_ = scatter_ops.scatter_add_

    chunk = shaping.chunk
    dsplit = shaping.dsplit
    hsplit = shaping.hsplit
    moveaxis = shaping.moveaxis
    movedim = shaping.movedim
    ravel = shaping.ravel
    split = shaping.split_method
    split_with_sizes = shaping.split_with_sizes
    swapaxes = shaping.swapaxes
    tensor_split = shaping.tensor_split
    unflatten = shaping.unflatten
    vsplit = shaping.vsplit

    log_softmax = softmax_ops.log_softmax
    softmax = softmax_ops.softmax

    argmax = sorting.argmax
    argmin = sorting.argmin
    argsort = sorting.argsort
    max = sorting.max
    min = sorting.min
    sort = sorting.sort
    topk = sorting.topk

    erf = special.erf
    erf_ = special.erf_
    erfc = special.erfc
    erfc_ = special.erfc_
    erfinv = special.erfinv
    erfinv_ = special.erfinv_
    exp2 = special.exp2
    exp2_ = special.exp2_
    log10 = special.log10
    log10_ = special.log10_
    log2 = special.log2
    log2_ = special.log2_
    logaddexp = special.logaddexp
    logaddexp2 = special.logaddexp2
    logit = special.logit
    logit_ = special.logit_
    xlogy = special.xlogy
    xlogy_ = special.xlogy_

    aminmax = statistics.aminmax
    corrcoef = statistics.corrcoef
    count_nonzero = statistics.count_nonzero
    cov = statistics.cov
    kthvalue = statistics.kthvalue
    logsumexp = statistics.logsumexp
    median = statistics.median
    mode = statistics.mode
    msort = statistics.msort
    nanmean = statistics.nanmean
    nanmedian = statistics.nanmedian
    nanquantile = statistics.nanquantile
    nansum = statistics.nansum
    quantile = statistics.quantile

    index_put = subscript.index_put
    index_put_ = subscript.index_put_

    is_signed = tensor_types.is_signed
    apply_ = tensor_types.apply_
    as_subclass = tensor_types.as_subclass
    new = tensor_types.new
    storage = tensor_types.storage
    type = tensor_types.type_

    acos = trigonometry.acos
    acos_ = trigonometry.acos_
    acosh = trigonometry.acosh
    acosh_ = trigonometry.acosh_
    asin = trigonometry.asin
    asin_ = trigonometry.asin_
    asinh = trigonometry.asinh
    asinh_ = trigonometry.asinh_
    atan = trigonometry.atan
    atan2 = trigonometry.atan2
    atan2_ = trigonometry.atan2_
    atan_ = trigonometry.atan_
    atanh = trigonometry.atanh
    atanh_ = trigonometry.atanh_
    cosh = trigonometry.cosh
    cosh_ = trigonometry.cosh_
    deg2rad = trigonometry.deg2rad
    deg2rad_ = trigonometry.deg2rad_
    hypot = trigonometry.hypot
    hypot_ = trigonometry.hypot_
    rad2deg = trigonometry.rad2deg
    rad2deg_ = trigonometry.rad2deg_
    sinc = trigonometry.sinc
    sinc_ = trigonometry.sinc_
    sinh = trigonometry.sinh
    sinh_ = trigonometry.sinh_
    tan = trigonometry.tan
    tan_ = trigonometry.tan_

    abs = unary.abs
    abs_ = unary.abs_
    ceil = unary.ceil
    ceil_ = unary.ceil_
    cos = unary.cos
    cos_ = unary.cos_
    exp = unary.exp
    exp_ = unary.exp_
    expm1 = unary.expm1
    expm1_ = unary.expm1_
    floor = unary.floor
    floor_ = unary.floor_
    frac = unary.frac
    frac_ = unary.frac_
    log = unary.log
    log1p = unary.log1p
    log1p_ = unary.log1p_
    log_ = unary.log_
    nan_to_num = unary.nan_to_num
    nan_to_num_ = unary.nan_to_num_
    neg = unary.neg
    neg_ = unary.neg_
    positive = unary.positive
    reciprocal = unary.reciprocal
    reciprocal_ = unary.reciprocal_
    round = unary.round
    round_ = unary.round_
    rsqrt = unary.rsqrt
    rsqrt_ = unary.rsqrt_
    sigmoid = unary.sigmoid
    sigmoid_ = unary.sigmoid_
    sign = unary.sign
    sign_ = unary.sign_
    signbit = unary.signbit
    sin = unary.sin
    sin_ = unary.sin_
    sqrt = unary.sqrt
    sqrt_ = unary.sqrt_
    tanh = unary.tanh
    tanh_ = unary.tanh_
    trunc = unary.trunc
    trunc_ = unary.trunc_

    bincount = histograms.bincount
    histc = histograms.histc
    histogram = histograms.histogram
    unique = unique_ops.unique
    unique_consecutive = unique_ops.unique_consecutive

    as_strided = views.as_strided
    broadcast_to = views.broadcast_to
    expand = views.expand
    expand_as = views.expand_as
    flatten = views.flatten
    permute = views.permute
    reshape = views.reshape
    reshape_as = views.reshape_as
    squeeze = views.squeeze
    t = views.t
    transpose = views.transpose
    unfold = views.unfold
    unsqueeze = views.unsqueeze
    view = views.view
    view_as = views.view_as

    set_ = buffers.set_

    index_reduce = combining.index_reduce
    index_reduce_ = combining.index_reduce_
    scatter_reduce = combining.scatter_reduce
    scatter_reduce_ = combining.scatter_reduce_

    digamma = gamma.digamma
    digamma_ = gamma.digamma_
    lgamma = gamma.lgamma
    lgamma_ = gamma.lgamma_
    mvlgamma = gamma.mvlgamma
    mvlgamma_ = gamma.mvlgamma_
    polygamma = gamma.polygamma_method
    polygamma_ = gamma.polygamma_

    adjoint = complex_ops.adjoint
    angle = complex_ops.angle
    conj = complex_ops.conj
    conj_physical = complex_ops.conj_physical
    conj_physical_ = complex_ops.conj_physical_
    is_conj = complex_ops.is_conj
    isreal = complex_ops.isreal
    resolve_conj = complex_ops.resolve_conj
    is_neg = complex_ops.is_conj
    resolve_neg = complex_ops.resolve_conj
    istft = short_time.istft
    stft = short_time.stft
    vdot = totals.vdot
    i0 = bessel.i0
    i0_ = bessel.i0_

    igamma = incomplete_gamma.igamma
    igamma_ = incomplete_gamma.igamma_
    igammac = incomplete_gamma.igammac
    igammac_ = incomplete_gamma.igammac_

    as_strided_ = reshaping.as_strided_
    resize_ = reshaping.resize_
    resize_as_ = reshaping.resize_as_
    squeeze_ = reshaping.squeeze_
    swapaxes_ = reshaping.swapaxes_
    swapdims_ = reshaping.transpose_
    t_ = reshaping.t_
    transpose_ = reshaping.transpose_
    unsqueeze_ = reshaping.unsqueeze_

    cholesky = cholesky_ops.cholesky
    cholesky_inverse = cholesky_ops.cholesky_inverse
    cholesky_solve = cholesky_ops.cholesky_solve

    lu_solve = lu_ops.lu_solve_for

    det = systems.det
    inverse = systems.inv
    logdet = systems.logdet
    slogdet = systems.slogdet

    svd = spectra.svd_with_v

    pinverse = ranks.pinverse

    matrix_exp = powers.matrix_exp
    matrix_power = powers.matrix_power

    orgqr = qr_ops.householder_product
    qr = qr_ops.qr_of_some

    triangular_solve = triangular.triangular_solve

    frexp = digits.frexp
    gcd = digits.gcd
    gcd_ = digits.gcd_
    lcm = digits.lcm
    lcm_ = digits.lcm_
    ldexp = digits.ldexp
    ldexp_ = digits.ldexp_
    nextafter = digits.nextafter
    nextafter_ = digits.nextafter_

    nonzero_static = places.nonzero_static

    diagonal_scatter = replacing.diagonal_scatter
    narrow_copy = replacing.narrow_copy
    put = replacing.put
    put_ = replacing.put_
    select_scatter = replacing.select_scatter
    slice_scatter = replacing.slice_scatter

    # Other names for the same functions
    absolute = unary.abs
    absolute_ = unary.abs_
    arccos = trigonometry.acos
    arccos_ = trigonometry.acos_
    arccosh = trigonometry.acosh
    arccosh_ = trigonometry.acosh_
    arcsin = trigonometry.asin
    arcsin_ = trigonometry.asin_
    arcsinh = trigonometry.asinh
    arcsinh_ = trigonometry.asinh_
    arctan = trigonometry.atan
    arctan2 = trigonometry.atan2
    arctan2_ = trigonometry.atan2_
    arctan_ = trigonometry.atan_
    arctanh = trigonometry.atanh
    arctanh_ = trigonometry.atanh_
    clip = arithmetic.clamp
    clip_ = arithmetic.clamp_
    divide = arithmetic.div
    divide_ = arithmetic.div_
    fix = unary.trunc
    fix_ = unary.trunc_
    ger = contractions.outer
    greater = comparison.gt
    greater_ = comparison.gt_
    greater_equal = comparison.ge
    greater_equal_ = comparison.ge_
    less = comparison.lt
    less_ = comparison.lt_
    less_equal = comparison.le
    less_equal_ = comparison.le_
    multiply = arithmetic.mul
    multiply_ = arithmetic.mul_
    negative = unary.neg
    negative_ = unary.neg_
    not_equal = comparison.ne
    not_equal_ = comparison.ne_
    sgn = unary.sign
    sgn_ = unary.sign_
    subtract = arithmetic.sub
    subtract_ = arithmetic.sub_
    swapdims = views.transpose


def install() -> None:
    for name in vars(TensorMethods).keys() - vars(Tensor).keys():
        setattr(Tensor, name, vars(TensorMethods)[name])
