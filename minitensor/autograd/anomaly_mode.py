"""Finding where a NaN comes from."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from minitensor.base import mode
from minitensor.base.callers import OURS, outwards, package_of, users_line
from minitensor.base.decorating import Function, within
from minitensor.base.op import Op
from minitensor.core.apply import apply
from minitensor.core.batching import level_of
from minitensor.core.history import detach
from minitensor.core.node import Node
from minitensor.core.op_node import OpNode
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.creation import EMPTY

__all__ = ["detect_anomaly", "is_anomaly_check_nan_enabled", "is_anomaly_enabled", "set_detect_anomaly"]

_UNSEEN = {"grad_enabled": False, "autocast": None, "region": None, "observer": None, "inside": None}

_is_checking = ContextVar("minitensor.is_checking", default=False)


class Site:
    """The module and the user's line that are running as it is made. Naming the module is slow, so that waits."""

    def __init__(self) -> None:
        self._line = users_line()
        frames = (x for x in outwards(sys._getframe(1)) if x.f_code.co_name == "__call__")
        callees = (x.f_locals.get("self") for x in frames if package_of(x.f_globals) in OURS)
        modules = [x for x in callees if hasattr(type(x), "named_modules")]
        self._kind = type(modules[0]).__name__ if modules else None
        self._modules: list[Any] = list(map(weakref.ref, modules))

    def __str__(self) -> str:
        if self._kind is None:
            return f"\n  {self._line}"
        inner = self._modules[0]()
        roots = (root for outer in reversed(self._modules) if (root := outer()) is not None)
        paths = (path for x in roots for path, each in x.named_modules(prefix=type(x).__name__) if each is inner)
        path = next(paths, self._kind)
        return f", in module {path}{f' ({self._kind})' * (path != self._kind)}\n  {self._line}"


class Finding(NamedTuple):
    what: str
    site: Site | None
    is_error: bool = True  # False for a NaN that no op made, which may be a missing value that the program expects


class Detector:
    """Checks each op going forward, but only whole nodes going backward, as gradient rules mask NaNs of their own."""

    def __init__(self, checks_nan: bool) -> None:
        self.checks_nan, self._has_warned = checks_nan, False

    def may_hold(self, flag: Tensor) -> bool:
        """A trace, which has no values, overrides this and `report`."""
        return bool(flag.item())

    def report(self, flag: Tensor, finding: Finding) -> None:
        if flag.item():
            self.announce(finding)

    def announce(self, finding: Finding) -> None:
        text = f"detect_anomaly: {finding.what}{finding.site or ''}"
        if finding.is_error:
            raise RuntimeError(text)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def on_node(self, node: Node) -> None:
        node.site = Site()

    def on_call(self, op: Op, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> Any:
        """Make the call and check it. None leaves it to `apply`."""
        current = mode.current()
        is_forward = current.inside != "backward" and not current.is_rerun
        is_asked_for = op is EMPTY or any(type(x) is float and x != x for x in inputs)
        if _is_checking.get() or not self.checks_nan or not is_forward or is_asked_for or op.host:
            return None
        token = _is_checking.set(True)
        try:
            return self._checked(op, inputs, attrs)
        finally:
            _is_checking.reset(token)

    def _checked(self, op: Op, inputs: Sequence[Any], attrs: tuple[Any, ...]) -> Any:
        count = op.mutates(*attrs) if callable(op.mutates) else op.mutates
        overwritten = _has_nan(inputs[:count])
        result = apply(op, inputs, attrs)
        # Of an op with a gradient, the later outputs are only for its backward.
        outputs = inputs[:count] or (result[: 1 if op.rules else None] if isinstance(result, tuple) else [result])
        if (found := _has_nan(outputs)) is None or not self.may_hold(found):
            return result
        call = op.name if op.is_variadic else f"{op.name}({', '.join(map(_shown, inputs))})"
        with mode.using(**_UNSEEN):
            flags = [x.to(found.device) for x in (overwritten, _has_nan(inputs[count:])) if x is not None]
            made, site = functools.reduce(lambda made, had: made & ~had, flags, found), Site()
            self.report(made, Finding(f"{call} made a NaN", site))
            if not (op.mutates or op.only_moves):  # whose NaNs may be in memory that was never initialised
                self.report(found, Finding(f"{call} was given a NaN that no checked op made", site, False))
        return result

    def on_arrival(self, node: Node, gradient: Tensor) -> None:
        """Each part of it has been checked, as it left its node."""
        owner = f"the result of {_name_of(node)}" if node.edges else f"a {node.specs[0]} leaf"
        cause = "adding up its parts made it, or a hook did, or backward was given it"
        self._check(gradient, node, f"the gradient of {owner} has a NaN: {cause}")

    def on_result(self, node: Node, place: int, gradient: Tensor) -> None:
        name = node.op.inputs.split()[place] if isinstance(node, OpNode) and not node.op.is_variadic else place
        self._check(gradient, node, f"the backward of {_name_of(node)} made a NaN for its input {name}")

    def _check(self, gradient: Tensor, node: Node, what: str) -> None:
        if self.checks_nan:
            token = _is_checking.set(True)
            try:
                if (found := _has_nan([gradient])) is not None:
                    self.report(found, Finding(what, getattr(node, "site", None)))
            finally:
                _is_checking.reset(token)


def _shown(operand: Any) -> str:
    return repr(operand._spec if isinstance(operand, Tensor) else operand)


def _name_of(node: Node) -> str:
    return node.op.name if isinstance(node, OpNode) else node.name().removesuffix("Backward")


def _has_nan(values: Iterable[Any]) -> Tensor | None:
    """A 0-dim flag, or None if none of them could have one."""
    found = None
    for x in values:
        if isinstance(x, Tensor) and x.dtype.is_differentiable and x.dtype.to_real().has_kernels and not x.is_meta:
            with mode.using(**_UNSEEN):
                while level := level_of(x := detach(x)):
                    x = level.whole(x)
                flag = (x != x).any()
                found = flag if found is None else found | flag.to(found.device)
    return found


def _switch(detector: Detector | None) -> Detector | None:
    return mode.current().interceptor.detect_with(detector)


class set_detect_anomaly:
    """Turns `detect_anomaly` on or off at once, for every thread. As a context, it also puts the old setting back."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = _switch(Detector(bool(check_nan)) if mode else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)


class detect_anomaly:
    """A context or a decorator in which the first op to make a NaN raises, with its module and the user's line.

    It checks forward and backward, in eager mode and in a Graph, and is slow. Any other error in backward also gets
    the line of its forward op, which is all that happens without `check_nan`.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self._checks_nan, self._before = bool(check_nan), list[Any]()

    def __enter__(self) -> None:
        self._before.append(_switch(Detector(self._checks_nan)))

    def __exit__(self, *exception: object) -> None:
        _switch(self._before.pop())

    def __call__(self, function: Function) -> Function:
        return within(lambda: detect_anomaly(self._checks_nan), function)


def is_anomaly_enabled() -> bool:
    """Whether `detect_anomaly` is on."""
    return mode.EAGER.detector is not None


def is_anomaly_check_nan_enabled() -> bool:
    """False only while `detect_anomaly` is on without `check_nan`."""
    return mode.EAGER.detector is None or mode.EAGER.detector.checks_nan
