"""Transforms of whole samples and of batches, and transforms as modules."""

import collections
import pickle

import numpy as np
import pytest

import minitensor as flow
from minitensor.vision import transforms as T
from minitensor.vision.transforms import v2
from tests.support import assert_close, assert_same

Image = pytest.importorskip("PIL.Image")

PIXELS = np.random.default_rng(0).integers(0, 256, (10, 15, 3), np.uint8)
PICTURE = Image.fromarray(PIXELS)


def test_v2_has_every_transform():
    assert set(T.__all__) - set(v2.__all__) == {"v2"}
    assert set(T.functional.__all__) <= set(v2.functional.__all__)


@pytest.mark.parametrize("source", [PICTURE, PIXELS])
def test_the_usual_recipe_passes_a_label_on(source):
    recipe = v2.Compose(
        [v2.ToImage(), v2.ToDtype(flow.float32, scale=True), v2.Normalize([0.5], [2]), v2.ToPureTensor()]
    )
    image, label = pickle.loads(pickle.dumps(recipe))(source, given := flow.tensor(3))
    assert_close(image, (PIXELS.transpose(2, 0, 1) / 255 - 0.5) / 2)
    assert label is given
    assert_same(recipe(source), image)


def test_the_images_of_a_sample_get_the_same_draws():
    recipe = v2.Compose([v2.RandomCrop(8, 2), v2.RandomHorizontalFlip(), v2.RandomAffine(30), v2.RandomResizedCrop(5)])
    sample = {"boxes": flow.ones(2, 4), "image": PICTURE, "more": [PICTURE.getchannel("G"), "name"]}
    results = [recipe(sample) for _ in range(8)]
    assert len({result["image"].tobytes() for result in results}) == 8
    for result in results:
        assert result["more"] == [result["image"].getchannel("G"), "name"]
        assert result["boxes"] is sample["boxes"]
    with pytest.raises(ValueError, match="must have one size"):
        recipe(PICTURE, PICTURE.resize((9, 9)))


@pytest.mark.parametrize("sample", [(PICTURE, PICTURE), (flow.tensor(3), PICTURE)])
def test_to_image_refuses_an_image_that_later_transforms_would_miss(sample):
    with pytest.raises(NotImplementedError, match="tv_tensors"):
        v2.ToImage()(*sample)


def test_conversions_leave_what_is_converted_already():
    levels = flow.ones(1, 2, 2, dtype=flow.uint8)
    assert v2.ToTensor()(levels) is v2.PILToTensor()(levels) is levels
    assert v2.ToPILImage()(PICTURE) is v2.ToDtype(flow.float32)(PICTURE) is PICTURE
    assert v2.RGB()(v2.ToDtype(flow.float32)(levels)).tolist() == [[[1.0] * 2] * 2] * 3
    assert v2.Lambda(abs, int)(-1, [-2.0, -3]) == (1, [-2.0, 3])


def test_only_v2_blurs_each_axis_by_its_own_draw():
    assert [len(set(kind(3).make_params([PICTURE])["sigma"])) for kind in (T.GaussianBlur, v2.GaussianBlur)] == [1, 2]


def test_subclasses_in_either_style():
    class Shifted(v2.Transform):
        def make_params(self, flat_inputs):
            return {"by": len(flat_inputs)}

        def transform(self, inpt, params):
            return inpt + params["by"]

    class Twice(T.Compose):
        def __init__(self, step):
            self.transforms = [step, step]

    assert [x.item() for x in Twice(Shifted())(flow.tensor(0), flow.tensor(0))] == [2, 0]
    assert flow.nn.Sequential(T.Pad(1), T.CenterCrop(3))(flow.ones(1, 1, 1)).sum((0, 1)).tolist() == [0, 1, 0]


def test_a_transform_from_release_0_1_still_runs():
    """Its pickle holds its settings, and nothing of a module's."""
    state = {"size": (5,), "interpolation": T.InterpolationMode.BILINEAR, "max_size": None}
    old = b"\x80\x02cminitensor.vision.transforms\nResize\n)\x81" + pickle.dumps(state, 2)[2:-1] + b"b."
    assert pickle.loads(old)(PICTURE) == PICTURE.resize((7, 5), Image.Resampling.BILINEAR)


def test_random_choice_and_order():
    flow.manual_seed(0)
    steps = [lambda text, letter=letter: text + letter for letter in "abc"]
    counts = collections.Counter(T.RandomChoice(steps, [3, 0, 1])("") for _ in range(400))
    assert counts.keys() == {"a", "c"} and 70 < counts["c"] < 130
    assert {T.RandomOrder(steps)("") for _ in range(60)} == {"abc", "acb", "bac", "bca", "cab", "cba"}


@pytest.mark.parametrize("kind", [v2.MixUp, v2.CutMix])
def test_labels_are_mixed_as_their_images_are(kind):
    flow.manual_seed(0)
    labels, kept = flow.arange(3), []
    images = flow.eye(3).view(3, 3, 1, 1).repeat(1, 1, 9, 12)  # each is white in its label's channel
    for _ in range(20):
        mixed, shares = kind(num_classes=3)(images, labels)
        assert_close(mixed.mean((2, 3)), shares)
        assert shares[1, 2] == 0
        kept.append(shares[1, 1].item())
    assert min(kept) < 0.6 and max(kept) > 0.85
    assert kind(num_classes=3)({"x": images, "Label": labels})["Label"].shape == (3, 3)
    with pytest.raises(ValueError, match="num_classes"):
        kind()(images, labels)
    with pytest.raises(ValueError, match="then their labels"):
        kind(num_classes=3)(images)
