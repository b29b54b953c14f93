"""Fetching a data set's files. A path only ever holds a whole file whose checksum was right."""

import hashlib
import http.client
import os
from collections.abc import Sequence

from minitensor.hub import copy_url
from minitensor.serialization.atomic import replacing

_MOST_BYTES = 1 << 30  # several times the largest file, so that a wrong answer cannot fill the disk


def _md5() -> "hashlib._Hash":
    return hashlib.md5(usedforsecurity=False)  # it is what the data sets' authors publish


def has_checksum(path: str, md5: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return hashlib.file_digest(file, _md5).hexdigest() == md5


def fetch(urls: Sequence[str], path: str, md5: str) -> None:
    """Fill `path` from the first address that gives the right bytes, unless it has them already."""
    if has_checksum(path, md5):
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    failures = []
    for url in urls:
        try:
            with replacing(path) as temporary:
                copy_url(url, temporary, most_bytes=_MOST_BYTES)
                if not has_checksum(temporary, md5):
                    raise ValueError(f"what arrived does not have the MD5 checksum {md5}")
            return
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"\n  {url}: {getattr(error, 'strerror', None) or error}")
    raise RuntimeError(f"cannot download {path}; fetch it by other means and put it there.{''.join(failures)}")
