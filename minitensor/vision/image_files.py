"""Finding image files, and reading them as RGB."""

import os
import re
from pathlib import Path
from typing import Any

from minitensor.base.extras import require
from minitensor.base.paths import StrPath

_EXTENSIONS = re.compile(r"\.(a?png|avif|bmp|dib|gif|hei[cf]|j(pe?g|pe|f?if)|mpo|p[bgnp]m|pjp(eg)?|tiff?|webp)\Z", re.I)
# Not BMP's, which is too short to tell by, nor TIFF's, which cameras' raw files share.
_SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)
# Pillow goes by a file's content, and would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "HEIF")
_ORIENTATION_TAG = 0x112
_TO_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_NEARLY_WHITE = 224


def is_image_file(path: str) -> bool:
    """By its suffix, or failing that by its first bytes, as downloads are often named after an address."""
    if _EXTENSIONS.search(path):
        return True
    try:
        with open(path, "rb") as file:
            return bool(_SIGNATURES.match(file.read(12)))
    except OSError:
        return False


def _visible_entries(folder: StrPath) -> list[str]:
    names = (name for name in os.listdir(folder) if not name.startswith(".") and name != "__MACOSX")
    return [os.path.join(folder, name) for name in sorted(names)]


def subfolders(folder: StrPath) -> list[str]:
    """The names of the folders in a folder, in order, without the hidden ones."""
    return [os.path.basename(path) for path in _visible_entries(folder) if os.path.isdir(path)]


def files_below(root: StrPath, name: str) -> list[str]:
    """The files at any depth in one of `root`'s folders, in order, without the hidden ones.

    Links are followed, but never to a folder already seen, nor back up to `root` or above it.
    """
    real_root = Path(root).resolve()
    seen, pending, files = {real_root, *real_root.parents}, [os.path.join(root, name)], []
    while pending:
        folder = pending.pop()
        if (real := Path(folder).resolve()) in seen:
            continue
        seen.add(real)
        for path in _visible_entries(folder):
            if os.path.isdir(path):
                pending.append(path)
            elif os.path.isfile(path) or not os.path.exists(path):  # a broken link is an image that has been lost
                files.append(path)
    return sorted(files)


def _to_eight_bits(image: Any) -> Any:
    """Scale a deep greyscale image, which Pillow's own conversion would clip."""
    white = 1 if image.mode == "F" else 65535
    is_int32 = image.mode == "I" and image.format == "TIFF"
    image = image.convert("F")
    darkest, brightest = image.getextrema()
    if is_int32:  # which no image fills, so it is taken to have as many bits as it uses
        white = min(white, max(255, 2 ** int(brightest).bit_length() - 1))
    if not 0 <= darkest <= brightest <= white:
        raise ValueError(f"its values run from {darkest:g} to {brightest:g}, outside 0 to {white}")
    return image.point(lambda value: value * (255 / white) + 0.5).convert("L")


def turn_to_upright(image: Any) -> str | None:
    """Only this tag is read, as Pillow's `exif_transpose` also writes all the others back, and fails at a bad one."""
    try:
        return _TO_UPRIGHT.get(int(image.getexif().get(_ORIENTATION_TAG, 1)))
    except Exception:  # the pixels are whole, however damaged the tags are
        return None


def _flattened(pillow: Any, image: Any) -> Any:
    """Laid over white, or over black if the drawing is itself white."""
    image = image.convert("RGBA")
    faintest, strongest = image.getchannel("A").getextrema()
    if faintest == strongest:  # it shows no shape, and some writers leave it at zero throughout
        return image
    flat = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image)
    if flat.convert("L").getextrema()[0] >= _NEARLY_WHITE:
        return pillow.alpha_composite(pillow.new("RGBA", image.size, "black"), image)
    return flat


def load_image(path: StrPath) -> Any:
    """An image file as an 8-bit RGB Pillow image, turned upright by its EXIF orientation, and on a plain ground."""
    pillow = require("PIL.Image", "reading image files")
    pillow.init()
    try:
        with pillow.open(path, formats=[name for name in _FORMATS if name in pillow.OPEN]) as image:
            image.load()  # which turns a TIFF, and drops its tag
            turn = turn_to_upright(image)
            if image.mode.startswith(("I", "F")):
                image = _to_eight_bits(image)
            elif image.has_transparency_data:
                image = _flattened(pillow, image)
            image = image.convert("RGB")
        if turn:
            image = image.transpose(pillow.Transpose[turn])
            image.info.clear()  # or its tags would have it turned again
        return image
    except Exception as error:  # decoders raise many kinds
        reason = "the format is not recognised" if isinstance(error, pillow.UnidentifiedImageError) else error
        raise OSError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or reason}") from error
