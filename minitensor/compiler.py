"""`compile` and its hints, for scripts that call them. `nn.Graph` is what compiles here."""

from typing import Any

from minitensor.base.notices import warn_once

__all__ = [
    "allow_in_graph",
    "assume_constant_result",
    "compile",
    "cudagraph_mark_step_begin",
    "disable",
    "is_compiling",
    "is_dynamo_compiling",
    "is_exporting",
    "reset",
]


def compile(model: Any = None, *, disable: bool = False, **options: Any) -> Any:
    """Return the model or the function as it is, and warn once that `nn.Graph` is the way to compile it."""
    if unknown := options.keys() - {"backend", "dynamic", "fullgraph", "mode", "name", "options"}:
        raise TypeError(f"compile() got an unexpected keyword argument {unknown.pop()!r}")
    if model is not None and not callable(model):
        raise TypeError(f"compile: expected a module or a function, not {type(model).__name__}")
    if not disable:
        warn_once("compile: the model runs eagerly, as it is; wrap its step in an nn.Graph to compile it")
    return (lambda decorated: decorated) if model is None else model


def is_compiling() -> bool:
    """Always False, as `compile` leaves code to run eagerly."""
    return False


def disable(fn: Any = None, *settings: Any, **options: Any) -> Any:
    """A hint to PyTorch's compiler. It returns the function as it is, or with none a decorator that does."""
    return (lambda decorated: decorated) if fn is None else fn


def reset() -> None:
    """Do nothing, as `compile` keeps no state."""


is_dynamo_compiling = is_exporting = is_compiling
allow_in_graph = assume_constant_result = disable
cudagraph_mark_step_begin = reset
