"""Image files as tensors, and grids of images."""

import numpy as np
import pytest

import minitensor as flow
from minitensor.vision import io, utils
from tests.support import assert_close, assert_same

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 9), np.uint8)
PICTURE = Image.fromarray(PIXELS.transpose(1, 2, 0))


def planes(image):
    return np.atleast_3d(image).transpose(2, 0, 1)


def test_a_png_is_read_in_each_mode(tmp_path):
    PICTURE.save(path := tmp_path / "a.png")
    assert_same(io.read_image(path), PIXELS)
    assert_same(io.decode_image(str(path), "RGB"), PIXELS[:3])
    assert_same(io.decode_png(io.read_file(path), io.ImageReadMode.GRAY_ALPHA), planes(PICTURE.convert("LA")))


def test_what_is_written_is_what_pillow_writes(tmp_path):
    io.write_png(flow.tensor(PIXELS[:1]), tmp_path / "a.png")
    io.write_jpeg(flow.tensor(PIXELS[:3]), tmp_path / "a.jpg", quality=90)
    PICTURE.convert("RGB").save(tmp_path / "b.jpg", quality=90)
    assert (tmp_path / "a.jpg").read_bytes() == (tmp_path / "b.jpg").read_bytes()
    with Image.open(tmp_path / "a.png") as png, Image.open(tmp_path / "a.jpg") as jpeg:
        assert_same(planes(png), PIXELS[:1])
        assert_same(io.decode_jpeg([io.read_file(tmp_path / "a.jpg")])[0], planes(jpeg))


def test_orientation_is_applied_on_request(tmp_path):
    (tags := Image.Exif())[0x112] = 6
    PICTURE.save(path := tmp_path / "a.png", exif=tags)
    assert_same(io.decode_image(path), PIXELS)
    assert_same(io.decode_image(path, apply_exif_orientation=True), np.rot90(PIXELS, -1, (1, 2)))


def test_an_animation_has_a_dimension_for_its_frames(tmp_path):
    red, blue = (Image.new("RGB", (1, 1), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "a.gif", save_all=True, append_images=[blue])
    assert io.decode_image(tmp_path / "a.gif")[..., 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]


def test_bad_files_are_named(tmp_path):
    data = io.encode_png(flow.tensor(PIXELS[:3]))
    Image.new("I;16", (2, 2)).save(tmp_path / "deep.png")
    for call, message in [
        (lambda: io.decode_jpeg(data), "decode_jpeg: .* not an image in the format JPEG"),
        (lambda: io.decode_image(data[:80]), "decode_image: the image is damaged"),
        (lambda: io.decode_image(data.float()), "decode_image: .* not float32"),
        (lambda: io.decode_image(data, "CMYK"), "decode_image: mode .*'CMYK'"),
        (lambda: io.decode_image(tmp_path / "deep.png"), "16 bits"),
        (lambda: io.encode_png(flow.rand(3, 2, 2)), "encode_png: .* not float32"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            call()


def test_a_grid_has_padded_rows():
    grid = utils.make_grid(list(flow.arange(1.0, 7).view(3, 1, 1, 2)), nrow=2, padding=1, pad_value=9)
    assert grid.tolist() == [[[9] * 7, [9, 1, 2, 9, 3, 4, 9], [9] * 7, [9, 5, 6, 9, 9, 9, 9], [9] * 7]] * 3


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 0.25, 0.5, 1]), ({"scale_each": True}, [0, 1, 0, 1]), ({"value_range": (0, 2)}, [0, 0, 0.5, 1])],
)
def test_a_grid_is_normalised(options, expected):
    images = flow.tensor([-1.0, 0, 1, 3]).view(2, 1, 1, 2)
    assert_close(utils.make_grid(images, padding=0, normalize=True, **options)[0, 0], expected)


def test_a_saved_image_is_rounded_and_clamped(tmp_path):
    utils.save_image(flow.tensor([[-1, 0.499, 0.5, 2]], requires_grad=True), tmp_path / "a.png")
    assert io.read_image(tmp_path / "a.png").tolist() == [[[0, 127, 128, 255]]] * 3
