"""The attribute behind both `allow_tf32` switches."""

from minitensor.vm.device import tf32
from minitensor.vm.executor import prepared


def tf32_switch(kind: str) -> property:
    def allow(owner: object, allowed: bool) -> None:
        if not isinstance(allowed, bool):
            raise TypeError(f"allow_tf32 must be True or False, not {allowed!r}")
        if allowed != tf32[kind]:
            tf32[kind] = allowed
            prepared.clear()

    return property(lambda owner: tf32[kind], allow)
