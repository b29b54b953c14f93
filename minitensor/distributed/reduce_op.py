"""The ways of combining the ranks' values."""

import enum

from minitensor.base.dtypes import dtype


class ReduceOp(enum.Enum):
    """How a reduction combines the ranks' values. `AVG` is for floats, and the bitwise ones are for the rest."""

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7


ReduceOp.RedOpType = ReduceOp  # type: ignore[attr-defined]  # in PyTorch, the type of its members


def check_op(name: str, op: object, kind: dtype) -> None:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{name}: op must be a ReduceOp, such as ReduceOp.SUM, not {op!r}")
    if op in ((ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR) if kind.is_floating_point else (ReduceOp.AVG,)):
        raise TypeError(f"{name}: {op} cannot be used on {kind.name}")
