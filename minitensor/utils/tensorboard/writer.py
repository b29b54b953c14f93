"""`SummaryWriter`."""

from __future__ import annotations

import itertools
import os
import socket
import time
from collections.abc import Mapping
from typing import Any, Self

from minitensor.base.paths import StrPath
from minitensor.utils.tensorboard import summaries
from minitensor.utils.tensorboard.encoding import field, record

__all__ = ["SummaryWriter"]

_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7  # fields of an event
_file_numbers = itertools.count()


class SummaryWriter:
    """Writes events to a file in `log_dir`, by default a new folder in `runs` whose name ends with `comment`.

    Each is written at once, so `max_queue` and `flush_secs` change nothing. `purge_step` has TensorBoard hide the
    earlier runs' events from that step on.
    """

    def __init__(
        self,
        log_dir: StrPath | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        host = socket.gethostname()
        self.log_dir = log_dir or os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{host}{comment}")
        self._suffix = filename_suffix
        self._series: dict[str, SummaryWriter] = {}
        os.makedirs(self.log_dir, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{host}.{os.getpid()}.{next(_file_numbers)}{filename_suffix}"
        self._path = os.path.abspath(os.path.join(self.log_dir, name))
        self._write(field(_VERSION, "brain.Event:2"), None, None)
        if purge_step is not None:
            self._write(field(_SESSION_LOG, field(1, 1)), purge_step, None)  # its status is START

    def _write(self, what: bytes, step: int | None, walltime: float | None) -> None:
        when = field(1, float(time.time() if walltime is None else walltime)) + field(2, int(step or 0))
        with open(self._path, "ab") as file:
            file.write(record(when + what))

    def _add(self, tag: str, value: bytes, step: int | None, walltime: float | None) -> None:
        self._write(field(_SUMMARY, field(1, field(1, str(tag)) + value)), step, walltime)

    def get_logdir(self) -> StrPath:
        """The folder of the event files."""
        return self.log_dir

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """A point of a curve, as float32."""
        self._add(tag, summaries.scalar(scalar_value), global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """A point of each of several curves in one chart. Each curve has a folder of its own."""
        for tag, value in tag_scalar_dict.items():
            folder = os.path.join(self.log_dir, f"{main_tag.replace('/', '_')}_{tag}")
            if folder not in self._series:
                self._series[folder] = SummaryWriter(folder, filename_suffix=self._suffix)
            self._series[folder].add_scalar(main_tag, value, global_step, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Markdown."""
        self._add(f"{tag}/text_summary", summaries.text(text_string), global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
    ) -> None:
        """How the values are spread. `bins` is a count or the edges. By default each is a tenth wider than the last."""
        self._add(tag, summaries.histogram(values, bins), global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """An image of bytes, or of floats from 0 to 1."""
        self._add(tag, summaries.image(img_tensor, dataformats), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """A batch of images, in rows of eight."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def flush(self) -> None:
        """Do nothing, as no event waits and no file stays open."""

    close = flush

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
