"""Files that the safetensors library has read, changed, and written again with their metadata."""

import io
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import minitensor as flow
from tests.serialization.support import fingerprint, saved, split


def rewritten(file, change):
    arrays = change(safetensors.numpy.load(file))
    return flow.load(io.BytesIO(safetensors.numpy.save(arrays, split(file)[0]["__metadata__"])))


def halved(arrays):
    return {name: array.astype("float16") if array.dtype == "float32" else array for name, array in arrays.items()}


def checkpoint(dtype=flow.float32, scale=1):
    weight = flow.nn.Parameter(flow.arange(6.0, dtype=dtype).view(2, 3) * scale)
    return {"model": {"embed": weight, "head": weight, "row": weight.detach()[1]}, "epoch": 3}


def test_the_metadata_has_the_mark_that_hugging_face_asks_for():
    assert split(saved(checkpoint()))[0]["__metadata__"]["format"] == "pt"


@pytest.mark.parametrize(
    ("change", "expected"),
    [(dict, {}), (halved, {"dtype": flow.float16}), (lambda x: {k: v * 2 for k, v in x.items()}, {"scale": 2})],
    ids=["copied", "cast", "other values"],
)
def test_the_object_keeps_its_form_if_names_and_shapes_are_kept(change, expected):
    loaded = rewritten(saved(checkpoint()), change)
    assert fingerprint(loaded) == fingerprint(checkpoint(**expected))
    assert loaded["model"]["head"] is loaded["model"]["embed"]


def test_an_array_that_was_cast_is_not_misread():
    loaded = rewritten(saved(np.array([1, 2], "float32")), lambda x: {k: v.astype("int32") for k, v in x.items()})
    assert (loaded.dtype, loaded.tolist()) == ("int32", [1, 2])


@pytest.mark.parametrize(
    "arrays", [{"renamed": np.ones((2, 3))}, {"model.embed": np.ones(4)}, {"b": np.ones(1), "model.embed": np.ones(1)}]
)
def test_with_other_names_or_shapes_it_is_a_plain_file(arrays):
    loaded = rewritten(saved(checkpoint()), lambda _: arrays)
    assert fingerprint({name: x.numpy() for name, x in loaded.items()}) == fingerprint(arrays)


def test_a_file_from_the_first_release_may_be_cast_too():
    file = (Path(__file__).parent / "fixtures/one-weight-0.1.safetensors").read_bytes()
    assert fingerprint(rewritten(file, halved)) == fingerprint({"weight": flow.ones(2, dtype=flow.float16)})
    with pytest.raises(flow.serialization.LoadError, match="damaged"):
        flow.load(io.BytesIO(file[:-1] + b"\0"))
