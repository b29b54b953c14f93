"""An allocator's counters, and their public forms."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minitensor.memory.sizes import format_bytes


@dataclass(slots=True)
class Statistics:
    live: int = 0  # bytes in pieces that are in use
    peak_live: int = 0
    reserved: int = 0  # bytes in blocks
    peak_reserved: int = 0
    allocations: int = 0
    blocks_acquired: int = 0
    blocks_returned: int = 0
    retries: int = 0  # times that the system refused a block
    failures: int = 0  # times that retrying did not help

    def add_block(self, size: int) -> None:
        self.blocks_acquired += 1
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def remove_block(self, size: int) -> None:
        self.blocks_returned += 1
        self.reserved -= size

    def change(self, live: int, reserved: int) -> None:
        self.live, self.reserved = self.live + live, self.reserved + reserved
        if self.live > self.peak_live:
            self.peak_live = self.live
        if self.reserved > self.peak_reserved:
            self.peak_reserved = self.reserved

    def reset_peaks(self) -> None:
        self.peak_live, self.peak_reserved = self.live, self.reserved

    def copy(self) -> Statistics:
        return replace(self)

    def as_dict(self) -> dict[str, int]:
        """Under PyTorch's keys."""
        return {
            "allocated_bytes.all.current": self.live,
            "allocated_bytes.all.peak": self.peak_live,
            "reserved_bytes.all.current": self.reserved,
            "reserved_bytes.all.peak": self.peak_reserved,
            "allocation.all.allocated": self.allocations,
            "segment.all.current": self.blocks_acquired - self.blocks_returned,
            "segment.all.allocated": self.blocks_acquired,
            "segment.all.freed": self.blocks_returned,
            "num_alloc_retries": self.retries,
            "num_ooms": self.failures,
        }

    def summary(self, device: str) -> str:
        rows = [
            (f"Memory on {device}", "now", "peak"),
            ("Allocated", format_bytes(self.live), format_bytes(self.peak_live)),
            ("Reserved", format_bytes(self.reserved), format_bytes(self.peak_reserved)),
            ("Blocks", self.blocks_acquired - self.blocks_returned, ""),
            ("Allocations", self.allocations, ""),
            ("Retries", self.retries, ""),
            ("Failures", self.failures, ""),
        ]
        return "\n".join(f"{label:<16}{now:>12}{peak:>14}".rstrip() for label, now, peak in rows)
