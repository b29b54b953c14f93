"""The errors of ops that meet bad values, such as an index. A function may count on them, or catch them."""

from __future__ import annotations

import dis
import functools
import itertools
import types
from collections.abc import Iterable, Sequence
from typing import Any

from minitensor.base.callers import is_users
from minitensor.graph.ir import Node, Uses, Value
from minitensor.ops.linalg.matrices import LinAlgError
from minitensor.vm.fusion import Read

ERRORS = IndexError, ValueError, RuntimeError, LinAlgError
_NAMES = {base.__name__ for kind in ERRORS for base in kind.__mro__[:-1]}


@functools.lru_cache(maxsize=1024)
def _catches(code: types.CodeType, offset: int) -> bool:
    """Whether an `except` around an instruction is bare, or names such an error."""
    if not code.co_exceptiontable:
        return False
    bytecode: Any = dis.Bytecode(code)
    steps, entries = list(bytecode), bytecode.exception_entries

    def handler_of(at: int) -> int | None:
        return next((x.target for x in entries if x.start <= at < x.end), None)

    handler = handler_of(offset)
    while handler is not None:
        cleanup = handler_of(handler)  # which all the clauses of one `try` share
        clauses = [x for x in steps if x.offset >= handler and handler_of(x.offset) == cleanup]
        names = [x.opname for x in clauses]
        is_named = "CHECK_EXC_MATCH" in names and any(str(x.argval) in _NAMES for x in clauses)
        if names[0] == "PUSH_EXC_INFO" and (names[1] == "POP_TOP" or is_named):
            return True
        handler = cleanup
    return False


def would_catch(frames: Iterable[types.FrameType], until: types.CodeType) -> bool:
    """Whether any of the user's frames within a call of that code would."""
    within = itertools.takewhile(lambda x: x.f_code is not until, frames)
    return any(is_users(x.f_globals) and _catches(x.f_code, x.f_lasti) for x in within)


def unread_checks(nodes: Sequence[Node], results: Iterable[Read], variables: Iterable[Value]) -> list[Read]:
    """A result of each op that can raise, and that would be dropped as nothing needs it."""
    if not any(node.op.fault for node in nodes):
        return []
    uses, outside, wanted, found = Uses.of(nodes), set(variables), {x.memory for x in results}, list[Read]()
    for node in reversed(nodes):
        value = node.outputs[0]
        is_needed = uses.root.get(value) in outside or not wanted.isdisjoint(node.outputs)
        if node.op.fault and not is_needed:
            while value in uses.overwriter:
                writer = nodes[uses.overwriter[value]]
                value = writer.outputs[writer.targets.index(value)]
            found.append(node.result()._replace(memory=value))
        if is_needed or node.op.fault:
            wanted.update(node.sources)
    return found
