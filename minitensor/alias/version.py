"""`torch.version`. Its `cuda` is None unless a GPU can be used, as programs take it for a sign of one."""

from minitensor.alias.names import VERSIONS
from minitensor.cuda import is_available

__version__ = VERSIONS["torch"]
hip = xpu = None
debug = False


def __getattr__(name: str) -> str | None:
    if name != "cuda":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return "13.0" if is_available() else None  # the toolkit of the `cuda` extra
