"""`detect_anomaly` in a Graph: the checks are traced with the step, and the host reads their flags after each call."""

from __future__ import annotations

from minitensor.autograd.anomaly_mode import Detector, Finding
from minitensor.base.devices import device
from minitensor.core.tensor import Tensor
from minitensor.ops.tensor.joining import stack


class TracedChecks(Detector):
    def __init__(self) -> None:
        super().__init__(checks_nan=True)
        self.findings: list[Finding] = []  # that a call may come to
        self._flags: list[Tensor] = []

    def may_hold(self, flag: Tensor) -> bool:
        return True

    def report(self, flag: Tensor, finding: Finding) -> None:
        self.findings.append(finding)
        self._flags.append(flag)

    def any_error(self, where: device) -> Tensor | None:
        """Of those so far, for the update to be skipped by."""
        errors = [flag.to(where) for flag, finding in zip(self._flags, self.findings, strict=True) if finding.is_error]
        return stack(errors).any() if errors else None

    def finish(self) -> list[Tensor]:
        """A vector with a flag for each finding, if there are any."""
        flags, self._flags = self._flags, []
        return [stack([flag.to(flags[0].device) for flag in flags])] if flags else []

    def read(self, flags: Tensor) -> None:
        for finding, is_found in zip(self.findings, flags.tolist(), strict=True):
            if is_found:
                self.announce(finding)
