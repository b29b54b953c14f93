"""Events added up, and their table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from minitensor.memory.allocator import MIB
from minitensor.profiler.events import Event


@dataclass(frozen=True, slots=True)
class Average:
    """The totals of the events that share a key."""

    key: str
    input_shapes: tuple[tuple[int, ...], ...] | None
    count: int
    seconds: float
    flops: int
    traffic: int
    allocated: int
    peak: int  # the most bytes that were in use during any of them

    @classmethod
    def of(cls, events: Sequence[Event], key: str, shapes: tuple[tuple[int, ...], ...] | None = None) -> "Average":
        totals = (sum(getattr(x, name) for x in events) for name in ("seconds", "flops", "traffic", "allocated"))
        return cls(key, shapes, len(events), *totals, max((x.in_use for x in events), default=0))  # type: ignore[call-arg]

    @property
    def cpu_time_total(self) -> float:
        """In microseconds, as in PyTorch."""
        return self.seconds * 1e6

    self_cpu_time_total = device_time_total = self_device_time_total = cpu_time_total


def _field_for(sort_by: str) -> str:
    """PyTorch has many names for time and for memory."""
    name = "seconds" if "_time" in sort_by else "allocated" if sort_by.endswith("_memory_usage") else sort_by
    if name not in (known := Average.__slots__[2:]):
        raise ValueError(f"table: cannot sort by {sort_by!r}; choose from {', '.join(known)}")
    return name


class Averages(list[Average]):
    """The rows of a profile's table."""

    def __init__(self, rows: Iterable[Average], in_ops: float, in_all: float) -> None:
        super().__init__(rows)
        self._in_ops, self._in_all = in_ops, in_all

    def _cells(self, row: Average) -> dict[str, str]:
        rate = 1e-9 / max(row.seconds, 1e-12)
        cells = {
            "Name": row.key,
            "Calls": str(row.count),
            "ms": f"{row.seconds * 1e3:.2f}",
            "Share": f"{row.seconds / self._in_all:.1%}",
            "GFLOP/s": f"{row.flops * rate:.1f}",
            "GB/s": f"{row.traffic * rate:.1f}",
            "Allocated MiB": f"{row.allocated / MIB:.1f}",
            "Peak MiB": f"{row.peak / MIB:.1f}",
        }
        if row.input_shapes is not None:
            cells["Input shapes"] = " ".join("x".join(map(str, shape)) or "()" for shape in row.input_shapes[:4])
        return cells

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The largest first, by time unless `sort_by` names another total. A negative `row_limit` shows all."""
        field = _field_for(sort_by or "seconds")
        ranked = sorted(self, key=lambda row: -getattr(row, field))[: None if row_limit < 0 else row_limit]
        rows = list(map(self._cells, ranked))
        columns = []
        for title in rows[0] if rows else ():
            cells = [title, *(row[title] for row in rows)]
            pad = str.ljust if title in ("Name", "Input shapes") else str.rjust
            columns.append([pad(cell, max(map(len, cells))) for cell in cells])
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        return "\n".join([*lines, f"{self._in_ops * 1e3:.2f} ms in ops, of {self._in_all * 1e3:.2f} ms in all"])

    def __str__(self) -> str:
        return self.table()
