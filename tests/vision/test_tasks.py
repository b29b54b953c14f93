import shutil

import pytest

import minitensor as flow
from minitensor.vision import Preprocessing
from minitensor.vision.datasets import GeneratedPatterns
from minitensor.vision.tasks import open_task
from tests.support import assert_same
from tests.vision.files import write_idx_folder, write_image_folder


@pytest.fixture
def photos(tmp_path):
    pytest.importorskip("PIL")
    return lambda counts: write_image_folder(tmp_path / "photos", counts)


def test_generated_images_depend_only_on_seed_and_index():
    state = flow.get_rng_state()
    image, label = GeneratedPatterns(10, 32)[7]
    assert_same(flow.get_rng_state(), state)
    assert (image.shape, label) == ((3, 32, 32), 2)
    assert 0 <= image.min() < image.max() <= 1
    assert_same(GeneratedPatterns(8, 32)[-1][0], image)


def test_no_generated_image_is_held_out_and_trained_on():
    task = open_task()
    images = [image.numpy().tobytes() for part in (task.train, task.held_out) for image, _ in part]
    assert len(set(images)) == len(images)
    assert task.prepare(Preprocessing()).size == 64


def test_class_folders_are_split_the_same_way_every_time(photos):
    root = photos({"cat": 10, "dog": 2, "train": 1})
    task = open_task(root)
    assert task.classes == ["cat", "dog", "train"]
    assert [(image.height - 20, label) for image, label in task.held_out] == [(1, 0), (6, 0), (1, 1)]
    assert [image.height - 20 for image, _ in task.train] == [0, 2, 3, 4, 5, 7, 8, 9, 0, 0]


@pytest.mark.parametrize("name", ["val", "test"])
def test_held_out_folders_are_labelled_by_name(photos, name):
    task = open_task(photos({"train/cat": 2, "train/dog": 1, f"{name}/dog": 2}))
    assert (task.classes, task.train.targets, task.held_out.targets) == (["cat", "dog"], [0, 0, 1], [1, 1])


def test_a_lone_train_folder_is_split(photos):
    task = open_task(photos({"train/cat": 3, "train/dog": 3}))
    assert (task.classes, len(task.train), len(task.held_out)) == (["cat", "dog"], 4, 2)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"train/cat": 2, "train/dog": 1, "val/fox": 1}, "does not train on: fox"),
        ({"cat": 1, "dog": 1}, "too few images"),
        ({"cat": 5}, "two classes"),
        ({"train/cat": 2, "train/dog": 2, "unlabelled/more": 2}, "has class folders in train/ but no val/"),
    ],
)
def test_folders_that_make_no_task(photos, counts, message):
    with pytest.raises(ValueError, match=message):
        open_task(photos(counts))


def test_parts_without_classes_are_not_taken_for_classes(photos):
    with pytest.raises(FileNotFoundError, match="train has no class folders"):
        open_task(photos({"train": 3, "val": 3}))


def test_only_photographs_for_training_are_augmented(photos, tmp_path):
    folder, idx = open_task(photos({"cat": 3, "dog": 3})), open_task(write_idx_folder(tmp_path / "idx", {"train": 9}))
    assert folder.prepare(Preprocessing(crop=0.9), 16) == Preprocessing(16, 0.9)
    assert idx.prepare(Preprocessing(crop=0.9)) == Preprocessing(12, 1.0)
    repeats = [flow.equal(part[0][0], part[0][0]) for task in (folder, idx) for part in (task.train, task.held_out)]
    assert repeats == [False, True, True, True]
    assert (folder.train[0][0].shape, idx.train[0][0].shape) == ((3, 16, 16), (3, 12, 12))


def test_the_fingerprint_follows_the_data_and_not_its_place(photos, tmp_path):
    root = photos({"cat": 3, "dog": 3})
    before = open_task(root).fingerprint
    assert open_task(shutil.copytree(root, tmp_path / "moved")).fingerprint == before
    shutil.copy(root / "cat" / "00.png", root / "cat" / "01.png")
    assert open_task(root).fingerprint != before

    a, b, c = (write_idx_folder(tmp_path / name, {"train": 6, "t10k": 2}, seed=int(name == "c")) for name in "abc")
    assert open_task(a).fingerprint == open_task(b).fingerprint != open_task(c).fingerprint


@pytest.mark.parametrize(
    "splits", ["Train Test", "training validation", "seg_train seg_test", "train2017 val2017", "TrainSet devSet"]
)
def test_splits_are_known_however_they_are_spelled(photos, splits):
    counts = zip(splits.split(), (3, 1), strict=True)
    task = open_task(photos({f"{split}/{name}": count for split, count in counts for name in ("cat", "dog")}))
    assert (task.classes, len(task.train), len(task.held_out)) == (["cat", "dog"], 6, 2)


def test_classes_may_sound_like_splits(photos):
    assert open_task(photos({"bullet_train": 3, "test_tube": 3})).classes == ["bullet_train", "test_tube"]


@pytest.mark.parametrize(("splits", "message"), [("val test", "no train/"), ("train_a train_b test", "several")])
def test_unclear_splits_are_refused(photos, splits, message):
    with pytest.raises(ValueError, match=message):
        open_task(photos({f"{split}/{name}": 2 for split in splits.split() for name in ("cat", "dog")}))
