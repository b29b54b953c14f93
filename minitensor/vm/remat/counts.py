"""What keeping to a budget has taken."""

from dataclasses import dataclass, fields

_SPILL_SECONDS = 2e-4  # of Python, to choose a value, write it out and read it back


@dataclass(slots=True)
class Counts:
    copied_bytes: float  # a second, as in the device's `Rates`
    peak: int = 0
    floor: int = 0
    evictions: int = 0
    replays: int = 0
    moves: int = 0
    spills: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    wait_seconds: float = 0.0  # measured. The other times are estimates
    useful_seconds: float = 0.0
    extra_seconds: float = 0.0
    earlier_seconds: float = 0.0  # both kinds, before the last reset

    @property
    def now(self) -> float:
        return self.earlier_seconds + self.useful_seconds + self.extra_seconds

    @property
    def cost(self) -> float:
        """The estimated seconds that the budget has added. A transfer costs some even if nothing waits for it."""
        copying = (self.bytes_read + self.bytes_written) / self.copied_bytes
        return self.extra_seconds + copying + self.spills * _SPILL_SECONDS

    def reset(self, peak: int, floor: int) -> None:
        fresh = Counts(self.copied_bytes, peak, floor, earlier_seconds=self.now)
        for field in fields(self):
            setattr(self, field.name, getattr(fresh, field.name))
