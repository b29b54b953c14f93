"""PyTorch's switch for kernels that repeat their bits. Here all do, so it is only remembered."""

_MODES = "default", "warn", "error"
_mode = 0


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """A hint that changes nothing, as every kernel repeats its bits."""
    set_deterministic_debug_mode("default" if not mode else "warn" if warn_only else "error")


def are_deterministic_algorithms_enabled() -> bool:
    """What `use_deterministic_algorithms` was last told, at first False."""
    return _mode > 0


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    """`use_deterministic_algorithms` by a level: 0 or "default", 1 or "warn", and 2 or "error"."""
    global _mode
    if debug_mode not in (*_MODES, 0, 1, 2):
        raise ValueError(f"set_deterministic_debug_mode: expected 0, 1, 2 or one of {_MODES}, not {debug_mode!r}")
    _mode = _MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def get_deterministic_debug_mode() -> int:
    """The level that was last set, at first 0."""
    return _mode
