"""The attributes behind the switches for TF32."""

from minitensor.vm.device import tf32
from minitensor.vm.executor import prepared

_AT_FIRST = dict(tf32)


def _allow(kind: str, allowed: bool) -> None:
    if not isinstance(allowed, bool):
        raise TypeError(f"allow_tf32 must be True or False, not {allowed!r}")
    if allowed != tf32[kind]:
        tf32[kind] = allowed
        prepared.clear()


def tf32_switch(kind: str) -> property:
    return property(lambda owner: tf32[kind], lambda owner, allowed: _allow(kind, allowed))


def precision_switch(*kinds: str) -> property:
    """The same by name: "tf32", "ieee", or "none" for each kind's default."""

    def get(owner: object) -> str:
        allowed = {tf32[kind] for kind in kinds}
        return "none" if len(allowed) > 1 else "tf32" if allowed.pop() else "ieee"

    def choose(owner: object, precision: str) -> None:
        if precision not in ("tf32", "ieee", "none"):
            raise ValueError(f"fp32_precision must be 'tf32', 'ieee' or 'none', not {precision!r}")
        for kind in kinds:
            _allow(kind, _AT_FIRST[kind] if precision == "none" else precision == "tf32")

    return property(get, choose)
