"""PyTorch's `_foreach_` functions, with which other libraries write their optimizers. Each is a loop over its lists."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from minitensor.base import devices, dtypes
from minitensor.core.tensor import Tensor

__all__ = [
    "_foreach_abs",
    "_foreach_abs_",
    "_foreach_add",
    "_foreach_add_",
    "_foreach_addcdiv",
    "_foreach_addcdiv_",
    "_foreach_addcmul",
    "_foreach_addcmul_",
    "_foreach_clamp_max",
    "_foreach_clamp_max_",
    "_foreach_clamp_min",
    "_foreach_clamp_min_",
    "_foreach_copy_",
    "_foreach_div",
    "_foreach_div_",
    "_foreach_exp",
    "_foreach_exp_",
    "_foreach_lerp",
    "_foreach_lerp_",
    "_foreach_log",
    "_foreach_log_",
    "_foreach_max",
    "_foreach_maximum",
    "_foreach_maximum_",
    "_foreach_minimum",
    "_foreach_minimum_",
    "_foreach_mul",
    "_foreach_mul_",
    "_foreach_neg",
    "_foreach_neg_",
    "_foreach_norm",
    "_foreach_pow",
    "_foreach_pow_",
    "_foreach_reciprocal",
    "_foreach_reciprocal_",
    "_foreach_rsqrt",
    "_foreach_rsqrt_",
    "_foreach_sign",
    "_foreach_sign_",
    "_foreach_sqrt",
    "_foreach_sqrt_",
    "_foreach_sub",
    "_foreach_sub_",
    "_foreach_zero_",
]

OverLists = Callable[..., Sequence[Tensor]]


def _method(name: str) -> Callable[..., Tensor]:
    return lambda x, *args, **options: getattr(x, name)(*args, **options)


def _each(name: str, function: Callable[..., Tensor] | None = None) -> OverLists:
    """A function of lists from one of tensors, by default a method. An argument that is no list serves every call."""
    op, apply_once = f"_foreach_{name}", function or _method(name)

    def over_lists(*arguments: Any, **options: Any) -> Sequence[Tensor]:
        lengths = [len(x) for x in arguments if isinstance(x, list | tuple)]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise RuntimeError(f"{op}: expected lists of one length that is not 0, got the lengths {lengths}")
        columns = [x if isinstance(x, list | tuple) else [x] * lengths[0] for x in arguments]
        results = tuple([apply_once(*row, **options) for row in zip(*columns, strict=True)])
        return arguments[0] if name.endswith("_") else results

    over_lists.__name__ = over_lists.__qualname__ = op
    return over_lists


def _each_scaled(name: str) -> OverLists:
    """`addcmul` and its kin, whose factor is one number, or a list or a vector of them."""
    over_lists = _each(name, lambda x, first, second, value: getattr(x, name)(first, second, value=value))

    def scaled(
        self: Sequence[Tensor],
        tensor1: Sequence[Tensor],
        tensor2: Sequence[Tensor],
        value: Any = 1,
        scalars: Any = None,
    ) -> Sequence[Tensor]:
        factors = value if scalars is None else scalars
        return over_lists(self, tensor1, tensor2, factors.tolist() if isinstance(factors, Tensor) else factors)

    return scaled


_foreach_abs, _foreach_abs_ = _each("abs"), _each("abs_")
_foreach_add, _foreach_add_ = _each("add"), _each("add_")
_foreach_addcdiv, _foreach_addcdiv_ = _each_scaled("addcdiv"), _each_scaled("addcdiv_")
_foreach_addcmul, _foreach_addcmul_ = _each_scaled("addcmul"), _each_scaled("addcmul_")
_foreach_clamp_max, _foreach_clamp_max_ = _each("clamp_max"), _each("clamp_max_")
_foreach_clamp_min, _foreach_clamp_min_ = _each("clamp_min"), _each("clamp_min_")
_foreach_div, _foreach_div_ = _each("div"), _each("div_")
_foreach_exp, _foreach_exp_ = _each("exp"), _each("exp_")
_foreach_lerp, _foreach_lerp_ = _each("lerp"), _each("lerp_")
_foreach_log, _foreach_log_ = _each("log"), _each("log_")
_foreach_mul, _foreach_mul_ = _each("mul"), _each("mul_")
_foreach_neg, _foreach_neg_ = _each("neg"), _each("neg_")
_foreach_pow, _foreach_pow_ = _each("pow", operator.pow), _each("pow_")
_foreach_reciprocal, _foreach_reciprocal_ = _each("reciprocal"), _each("reciprocal_")
_foreach_rsqrt, _foreach_rsqrt_ = _each("rsqrt"), _each("rsqrt_")
_foreach_sign, _foreach_sign_ = _each("sign"), _each("sign_")
_foreach_sqrt, _foreach_sqrt_ = _each("sqrt"), _each("sqrt_")
_foreach_sub, _foreach_sub_ = _each("sub"), _each("sub_")
_foreach_maximum, _foreach_maximum_ = _foreach_clamp_min, _foreach_clamp_min_
_foreach_minimum, _foreach_minimum_ = _foreach_clamp_max, _foreach_clamp_max_
_foreach_copy_, _foreach_zero_, _foreach_max = _each("copy_"), _each("zero_"), _each("max")
_foreach_norm = _each("norm", lambda x, ord=2, dtype=None: x.norm(ord, dtype=dtype))

Rows = tuple[list[list[Tensor | None]], list[int]]


def rows_by_device_and_dtype(
    tensorlistlist: Sequence[Sequence[Any]], with_indices: bool = False
) -> dict[tuple[devices.device, dtypes.dtype], Rows]:
    """Parallel lists, split by the device and dtype of the first one's tensors, with the places that they came from."""
    groups: dict[tuple[devices.device, dtypes.dtype], Rows] = {}
    for place, first in enumerate(tensorlistlist[0]):
        columns, places = groups.setdefault((first.device, first.dtype), ([[] for _ in tensorlistlist], []))
        for column, tensors in zip(columns, tensorlistlist, strict=True):
            column += tensors[place : place + 1]  # a list that an optimizer does not use is empty
        places += [place] * with_indices
    return groups
