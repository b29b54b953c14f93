import os
import re
import struct

import numpy as np
import pytest

from minitensor.vision import load_image
from minitensor.vision.datasets import DatasetFolder, ImageFolder
from tests.support import assert_same
from tests.vision.files import write_image_folder

Image = pytest.importorskip("PIL.Image")

ORANGE, GREY = (200, 100, 50), (128, 128, 128)


def plain(mode, colour):
    return Image.new(mode, (8, 6), colour)


def palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.filterwarnings("error")
def test_every_real_image_loads_as_rgb_and_the_rest_is_ignored(tmp_path):
    files = {
        "upper.JPG": (plain("RGB", ORANGE), {}, ORANGE),
        "long.jpeg": (plain("RGB", ORANGE), {}, ORANGE),
        "grey.png": (plain("L", 128), {}, GREY),
        "grey and alpha.png": (plain("LA", (128, 9)), {}, GREY),
        "bits.png": (plain("1", 1), {}, (255, 255, 255)),
        "palette.gif": (palette(), {}, ORANGE),
        "transparent palette.png": (palette(), {"transparency": bytes([0, 128])}, ORANGE),
        "alpha.png": (plain("RGBA", (*ORANGE, 200)), {}, ORANGE),
        "cmyk.jpg": (plain("CMYK", (55, 155, 205, 0)), {}, ORANGE),
        "deep.png": (plain("I;16", 128 * 257), {}, GREY),
        "deep.pgm": (plain("I;16", 128 * 257), {}, GREY),
        "big-endian.tif": (Image.frombytes("I;16B", (8, 6), b"\x80\x10" * 48), {}, GREY),
        "float.tiff": (plain("F", 0.5), {}, GREY),
        "deeper/été à Zürich.bmp": (plain("RGB", ORANGE), {}, ORANGE),
        "really a png.jpg": (plain("RGB", ORANGE), {"format": "PNG"}, ORANGE),
    }
    folder = tmp_path / "crème brûlée"
    (folder / "deeper").mkdir(parents=True)
    for name, (image, options, _) in files.items():
        image.save(folder / name, **options)
    write_image_folder(tmp_path, {".git": 1, "__MACOSX": 1, "crème brûlée/.ipynb_checkpoints": 1})
    for junk in (folder / ".DS_Store", folder / "._x.jpg", folder / "notes.txt", tmp_path / "README"):
        junk.write_text("not an image")
    os.mkfifo(folder / "pipe.jpg")

    data = ImageFolder(tmp_path)
    assert data.classes == ["crème brûlée"]
    assert [path for path, _ in data.samples] == [str(folder / name) for name in sorted(files)]
    for (image, label), name in zip(data, sorted(files), strict=True):
        assert (image.mode, image.size, label) == ("RGB", (8, 6), 0)
        lossy = name.lower().endswith((".jpg", ".jpeg"))
        assert np.abs(np.asarray(image, int) - files[name][2]).max() <= 2 * lossy, name


def test_sixteen_bits_are_scaled_to_the_nearest_byte(tmp_path):
    values = np.arange(65536, dtype=np.uint16).reshape(256, 256)
    Image.fromarray(values).save(tmp_path / "ramp.png")
    np.testing.assert_array_equal(np.asarray(load_image(tmp_path / "ramp.png"))[..., 0], np.round(values / 257))


def test_values_that_would_be_clipped_are_refused(tmp_path):
    plain("I", 70_000).save(tmp_path / "wide.tif")
    with pytest.raises(OSError, match=r"wide\.tif: .*70000"):
        load_image(tmp_path / "wide.tif")


def test_exif_orientation_is_applied(tmp_path):
    pixels = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    Image.fromarray(pixels).save(tmp_path / "sideways.png", exif=exif)
    np.testing.assert_array_equal(np.asarray(load_image(tmp_path / "sideways.png")), np.rot90(pixels, -1))


def test_labels_and_transforms(tmp_path):
    data = ImageFolder(write_image_folder(tmp_path, {"dog": 1, "cat": 2}), lambda image: image.size, str)
    assert (data.classes, data.class_to_idx, data.targets) == (["cat", "dog"], {"cat": 0, "dog": 1}, [0, 0, 1])
    assert list(data) == [((30, 20), "0"), ((29, 21), "0"), ((30, 20), "1")]
    chosen = ImageFolder(tmp_path, loader=os.path.basename, is_valid_file=lambda p: "01.png" in p, allow_empty=True)
    assert list(chosen) == [("01.png", 0)]


def test_links_are_followed_but_not_round_loops(tmp_path):
    root = write_image_folder(tmp_path / "data", {"cat": 2, "dog": 1})
    write_image_folder(tmp_path, {"birds": 3, "unrelated": 1})
    (root / "bird").symlink_to(tmp_path / "birds")
    for name, target in {"here": ".", "root": "..", "above": "../..", "itself": "itself"}.items():
        (root / "cat" / name).symlink_to(target)
    assert ImageFolder(root).targets == [0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize("damage", ["empty", "text", "cut", "broken link"])
def test_an_unreadable_image_is_named(tmp_path, damage):
    path = write_image_folder(tmp_path, {"cat": 2}) / "cat" / "01.png"
    if damage == "broken link":
        path.unlink()
        path.symlink_to("gone")
    else:
        path.write_bytes({"empty": b"", "text": b"<html>", "cut": path.read_bytes()[:200]}[damage])
    data = ImageFolder(tmp_path)
    assert data[0][0].mode == "RGB"
    with pytest.raises(OSError, match=re.escape(str(path))):
        data[1]


def test_a_folder_without_classes_or_images_is_named(tmp_path):
    write_image_folder(tmp_path, {"cat": 1, "dog": 0})
    for root, named in ((tmp_path / "cat",) * 2, (tmp_path / "missing",) * 2, (tmp_path, tmp_path / "dog")):
        with pytest.raises(FileNotFoundError, match=re.escape(str(named))):
            ImageFolder(root)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_stands_out_from_its_transparent_ground(tmp_path, mode, ink, ground):
    pixels = np.full((1, 2, 4), ink, np.uint8)
    pixels[0, :, 3] = 255, 0
    Image.fromarray(pixels).convert(mode).save(tmp_path / "ink.png")
    assert np.asarray(load_image(tmp_path / "ink.png")).tolist() == [[[ink] * 3, [ground] * 3]]


def test_images_are_found_under_odd_names(tmp_path):
    (tmp_path / "cat").mkdir()
    for name in "a.jfif", "b.JPE", "c.jpg_large", "d":
        plain("RGB", ORANGE).save(tmp_path / "cat" / name, "JPEG")
    (tmp_path / "cat" / "README").write_text("Cats")
    assert [image.size for image, _ in ImageFolder(tmp_path)] == [(8, 6)] * 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_every_orientation_is_undone_as_pillow_would(tmp_path, suffix, orientation):
    (exif := Image.Exif())[0x112] = orientation
    Image.fromarray(np.arange(0, 240, 20, np.uint8).reshape(3, 4)).save(path := tmp_path / f"a.{suffix}", exif=exif)
    upright = pytest.importorskip("PIL.ImageOps").exif_transpose
    with Image.open(path) as image:
        assert_same(np.asarray(upright(load_image(path))), np.asarray(upright(image).convert("RGB")))


def test_bad_tags_do_not_spoil_an_image(tmp_path):
    turned, resolution_as_text = struct.pack("<HHII", 0x112, 3, 1, 6), struct.pack("<HHI4s", 0x11A, 2, 3, b"96")
    mistyped = b"II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    for name, tags, size in ("a.jpg", mistyped, (6, 8)), ("b.png", b"not tags at all", (8, 6)):
        plain("RGB", ORANGE).save(tmp_path / name, exif=b"Exif\0\0" + tags)
        assert load_image(tmp_path / name).size == size


@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_an_int32_tiff_is_scaled_from_the_bits_that_it_uses(tmp_path, white):
    Image.fromarray(np.array([[0, white // 5, white]], np.int32)).save(tmp_path / "a.tif")
    assert np.asarray(load_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 51, 255]


def test_a_folder_of_other_files_with_classes_of_its_own_choosing(tmp_path):
    class Chosen(DatasetFolder):
        def find_classes(self, directory):
            return ["c", "a"], {"c": 0, "a": 1}

    for name in "a/1.TXT", "a/2.csv", "b/3.txt", "c/4.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(Chosen(tmp_path, os.path.basename, (".txt",))) == [("1.TXT", 1), ("4.txt", 0)]
    with pytest.raises(ValueError, match="either extensions or is_valid_file"):
        Chosen(tmp_path, os.path.basename)
