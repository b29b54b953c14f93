"""The assertions that libraries make through PyTorch."""

from collections.abc import Callable

from minitensor.base import dtypes, mode
from minitensor.core.batching import level_of
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.vm.runtime import executor_for

Message = Callable[[], object] | None


def may_hold(valid: Tensor) -> bool:
    """True also where there are no values to tell by: on meta, and in a Graph."""
    while level := level_of(valid):
        valid = level.whole(valid)
    if executor_for(valid.device).has_values:
        return not (~valid).any()  # a dry run reads zeros
    mode.current().interceptor.assume(valid)
    return True


def _assert(condition: object, message: str) -> None:
    """Python's `assert`, as a function."""
    if not condition:
        raise AssertionError(message)


def _check_with(error_type: type[Exception], cond: bool, message: Message) -> None:
    """Raise `error_type(message())` unless `cond` holds."""
    if not isinstance(cond, bool):
        raise TypeError(f"_check: cond must be a bool, not {type(cond).__name__}")
    if not cond:
        raise error_type("expected the condition to hold, but it does not" if message is None else str(message()))


def _check(cond: bool, message: Message = None) -> None:
    """Raise `RuntimeError(message())` unless `cond` holds."""
    _check_with(RuntimeError, cond, message)


def _check_tensor_all_with(error_type: type[Exception], cond: Tensor, message: Message = None) -> None:
    """Raise `error_type(message())` unless all of a bool tensor holds. One with no values, as on meta, passes."""
    if require_tensor("_check_tensor_all_with", cond, "cond").dtype is not dtypes.bool_:
        raise TypeError(f"_check_tensor_all_with: cond must be a bool tensor, not {cond.dtype.name}")
    _check_with(error_type, may_hold(cond), message)


def _check_tensor_all(cond: Tensor, message: Message = None) -> None:
    """Raise `RuntimeError(message())` unless all of a bool tensor holds."""
    _check_tensor_all_with(RuntimeError, cond, message)


def _assert_async(input: Tensor, assert_msg: str = "expected a tensor that is not zero") -> None:
    """Raise `RuntimeError` if a tensor of one element is zero. Despite its name, it waits for the value."""
    if require_tensor("_assert_async", input).numel != 1:
        raise RuntimeError(f"_assert_async: expected one element, got shape {list(input.shape)}")
    _check_tensor_all(input.bool(), lambda: assert_msg)
