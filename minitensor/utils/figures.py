"""Figures, drawn by matplotlib and written atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minitensor.base.extras import require
from minitensor.base.paths import StrPath
from minitensor.serialization.atomic import replacing

_FORMATS = ("png", "jpg", "jpeg", "pdf", "svg")


def plot_format(path: StrPath) -> str:
    """The format that a path's suffix asks for. It raises if that cannot be drawn, so call it before a long run."""
    require("matplotlib.figure", "plotting")
    if (suffix := Path(path).suffix[1:].lower()) not in _FORMATS:
        raise ValueError(f"cannot plot to {path}: its suffix must be one of {', '.join(_FORMATS)}")
    return suffix


@contextmanager
def drawing(path: StrPath, inches: tuple[float, float]) -> Iterator[Any]:
    """A new figure, which is saved at the end of the block."""
    file_format = plot_format(path)
    figure = require("matplotlib.figure", "plotting").Figure(figsize=inches, layout="constrained")
    yield figure
    with replacing(os.fspath(path)) as temporary:
        figure.savefig(temporary, format=file_format, dpi=120)
