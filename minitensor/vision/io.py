"""Image files and their bytes as tensors, through Pillow."""

import enum
import os
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from minitensor.base import dtypes
from minitensor.base.devices import CPU
from minitensor.base.extras import require
from minitensor.base.paths import StrPath
from minitensor.core.tensor import Tensor, require_tensor
from minitensor.ops.tensor.creation import tensor
from minitensor.ops.tensor.joining import stack
from minitensor.vision.image_files import turn_to_upright
from minitensor.vision.imaging.conversion import channels_first, to_pillow

__all__ = [
    "ImageReadMode",
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "encode_jpeg",
    "encode_png",
    "read_file",
    "read_image",
    "write_file",
    "write_jpeg",
    "write_png",
]

_PNG_DEPTH_OFFSET = 24


class ImageReadMode(enum.Enum):
    """The channels to decode an image to."""

    UNCHANGED = 0
    GRAY = 1
    GRAY_ALPHA = 2
    RGB = 3
    RGB_ALPHA = RGBA = 4


Mode = ImageReadMode | str


def _as_tensor(data: bytes) -> Tensor:
    return tensor(np.frombuffer(data, np.uint8), device=CPU)


def _as_bytes(op: str, data: Tensor) -> bytes:
    if require_tensor(op, data).dtype is not dtypes.uint8 or data.ndim != 1:
        raise RuntimeError(f"{op}: expected a vector of uint8, not {data.dtype.name}{list(data.shape)}")
    return data.cpu().numpy().tobytes()


def read_file(path: StrPath) -> Tensor:
    """A file's bytes, as a vector of uint8."""
    return _as_tensor(Path(path).read_bytes())


def write_file(filename: StrPath, data: Tensor) -> None:
    """Write a vector of uint8 as a file."""
    Path(filename).write_bytes(_as_bytes("write_file", data))


def _pillow_mode(op: str, mode: Mode) -> str | None:
    known = ImageReadMode.__members__.get(mode.upper()) if isinstance(mode, str) else mode
    if not isinstance(known, ImageReadMode):
        raise ValueError(f"{op}: mode must be one of {', '.join(ImageReadMode.__members__)}, not {mode!r}")
    return (None, "L", "LA", "RGB", "RGBA")[known.value]


def _pixels(op: str, image: Any, mode: str | None, turns: bool) -> Tensor:
    if image.format == "GIF":  # whatever the mode, as in torchvision
        frames = require("PIL.ImageSequence", op).Iterator(image)
        return stack([channels_first(op, frame.convert("RGB")) for frame in frames]).squeeze(0)
    if mode == "L":
        image.draft("L", None)  # a JPEG holds its luma
    if turns and (turn := turn_to_upright(image)):
        image = image.transpose(require("PIL.Image", op).Transpose[turn])
    return channels_first(op, image.convert(mode or ("L" if image.mode == "1" else image.mode)))


def _decode(op: str, data: bytes, formats: list[str], mode: Mode, turns: bool) -> Tensor:
    pillow, wanted = require("PIL.Image", op), _pillow_mode(op, mode)
    try:
        with pillow.open(BytesIO(data), formats=formats) as image:
            if image.format == "PNG" and data[_PNG_DEPTH_OFFSET] > 8:
                raise NotImplementedError(f"{op}: a PNG of 16 bits a channel cannot be decoded")
            return _pixels(op, image, wanted, turns)
    except pillow.UnidentifiedImageError:
        raise RuntimeError(f"{op}: the data is not an image in the format {' or '.join(formats)}") from None
    except (OSError, SyntaxError) as error:
        raise RuntimeError(f"{op}: the image is damaged: {error}") from error


def decode_image(
    input: Tensor | StrPath, mode: Mode = ImageReadMode.UNCHANGED, apply_exif_orientation: bool = False
) -> Tensor:
    """A JPEG, PNG, WebP or GIF, from its path or its bytes, as uint8 [C, H, W]. An animated GIF is [N, 3, H, W]."""
    data = Path(input).read_bytes() if isinstance(input, str | os.PathLike) else _as_bytes("decode_image", input)
    return _decode("decode_image", data, ["JPEG", "PNG", "WEBP", "GIF"], mode, apply_exif_orientation)


def read_image(path: StrPath, mode: Mode = ImageReadMode.UNCHANGED, apply_exif_orientation: bool = False) -> Tensor:
    """`decode_image` of a file."""
    return decode_image(path, mode, apply_exif_orientation)


def decode_jpeg(
    input: Tensor | list[Tensor],
    mode: Mode = ImageReadMode.UNCHANGED,
    device: Any = "cpu",
    apply_exif_orientation: bool = False,
) -> Any:
    """A JPEG's bytes as uint8 [C, H, W] on `device`, or a list of those. The CPU does the decoding."""
    if isinstance(input, list):
        return [decode_jpeg(data, mode, device, apply_exif_orientation) for data in input]
    return _decode("decode_jpeg", _as_bytes("decode_jpeg", input), ["JPEG"], mode, apply_exif_orientation).to(device)


def decode_png(input: Tensor, mode: Mode = ImageReadMode.UNCHANGED, apply_exif_orientation: bool = False) -> Tensor:
    """A PNG's bytes as uint8 [C, H, W]."""
    return _decode("decode_png", _as_bytes("decode_png", input), ["PNG"], mode, apply_exif_orientation)


def _encode(op: str, image: Tensor, **options: Any) -> Tensor:
    if require_tensor(op, image).dtype is not dtypes.uint8 or image.ndim != 3 or len(image) not in (1, 3):
        raise RuntimeError(
            f"{op}: expected an image of uint8 [1 or 3, H, W], not {image.dtype.name}{list(image.shape)}"
        )
    to_pillow(op, image.cpu(), None).save(file := BytesIO(), **options)
    return _as_tensor(file.getvalue())


def encode_jpeg(input: Tensor | list[Tensor], quality: int = 75) -> Any:
    """An image of uint8 [1 or 3, H, W] as a JPEG's bytes, or a list of images as a list of those."""
    if not 1 <= quality <= 100:
        raise ValueError(f"encode_jpeg: quality must be 1 to 100, not {quality}")
    if isinstance(input, list):
        return [encode_jpeg(image, quality) for image in input]
    return _encode("encode_jpeg", input, format="JPEG", quality=quality)


def encode_png(input: Tensor, compression_level: int = 6) -> Tensor:
    """An image of uint8 [1 or 3, H, W] as a PNG's bytes."""
    if not 0 <= compression_level <= 9:
        raise ValueError(f"encode_png: compression_level must be 0 to 9, not {compression_level}")
    return _encode("encode_png", input, format="PNG", compress_level=compression_level)


def write_jpeg(input: Tensor, filename: StrPath, quality: int = 75) -> None:
    """Write an image of uint8 [1 or 3, H, W] as a JPEG file."""
    write_file(filename, encode_jpeg(input, quality))


def write_png(input: Tensor, filename: StrPath, compression_level: int = 6) -> None:
    """Write an image of uint8 [1 or 3, H, W] as a PNG file."""
    write_file(filename, encode_png(input, compression_level))
