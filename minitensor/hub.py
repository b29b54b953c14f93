"""Downloading weights from an address, into the folder where PyTorch keeps them."""

import errno
import hashlib
import math
import os
import re
import urllib.request
from typing import Any
from urllib.parse import urlparse

from tqdm import tqdm

from minitensor import serialization
from minitensor.serialization.atomic import replacing
from minitensor.serialization.placement import MapLocation

__all__ = ["download_url_to_file", "get_dir", "load_state_dict_from_url", "set_dir"]

HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")  # as in resnet18-f37072fd.pth
_PATIENCE_SECONDS = 60

_chosen: str | None = None


def get_dir() -> str:
    """Where downloads are kept: what `set_dir` chose, or else `hub` in `TORCH_HOME`, by default `~/.cache/torch`."""
    home = os.environ.get("TORCH_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch")
    return _chosen or os.path.join(os.path.expanduser(home), "hub")


def set_dir(d: str | os.PathLike[str]) -> None:
    """Keep downloads in this folder from now on."""
    global _chosen
    _chosen = os.path.expanduser(d)


def copy_url(url: str, path: str, progress: bool = True, most_bytes: float = math.inf) -> None:
    with urllib.request.urlopen(url, timeout=_PATIENCE_SECONDS) as response, open(path, "wb") as file:
        name, length = url.rpartition("/")[2], getattr(response, "length", None)
        with tqdm(desc=name, total=length, unit="B", unit_scale=True, disable=None if progress else True) as bar:
            while chunk := response.read(1 << 16):
                bar.update(file.write(chunk))
                if file.tell() > most_bytes:
                    raise ValueError(f"it is longer than {most_bytes} bytes")
        if length is not None and file.tell() < length:
            raise OSError(errno.EIO, f"the download ended after {file.tell()} of {length} bytes")


def download_url_to_file(
    url: str, dst: str | os.PathLike[str], hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Fetch a file. `dst` changes only if all of it arrives, and its SHA-256 in hex starts with `hash_prefix`."""
    with replacing(os.path.expanduser(dst)) as temporary:
        copy_url(url, temporary, progress)
        if hash_prefix is not None:
            with open(temporary, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if not digest.startswith(hash_prefix):
                raise RuntimeError(f"download_url_to_file: the SHA-256 of {url} is {digest}, not {hash_prefix}...")


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike[str] | None = None,
    map_location: MapLocation = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = False,
) -> Any:
    """`load` a file from `model_dir`, by default `checkpoints` in `get_dir()`, and first fetch it if it is not there.

    With `check_hash`, a name such as `resnet18-f37072fd.pth` gives the start of the download's SHA-256.
    """
    folder = os.path.join(get_dir(), "checkpoints") if model_dir is None else model_dir
    if not (name := file_name or os.path.basename(urlparse(url).path)):
        raise ValueError(f"load_state_dict_from_url: {url!r} ends in no file's name; give file_name")
    if not os.path.exists(path := os.path.join(folder, name)):
        os.makedirs(folder, exist_ok=True)
        found = HASH_REGEX.search(name) if check_hash else None
        download_url_to_file(url, path, found[1] if found else None, progress)
    return serialization.load(path, map_location, weights_only=weights_only)
