"""Files that go from PyTorch to minitensor, and back. Run as a module, this writes the fixtures of the main tests."""

import argparse
import collections
import io

import pytest
import safetensors

import minitensor as flow
from minitensor.serialization import LoadError
from tests.serialization.support import fingerprint
from tests.serialization.test_objects import MORE_PLAIN, PLAIN
from tests.serialization.torch_sample import checkpoint
from tests.support import ROOT, assert_close, assert_same

torch = pytest.importorskip("torch")

either_form = pytest.mark.parametrize("zipped", [True, False])


def carried(obj, zipped=True, **options):
    torch.save(obj, stream := io.BytesIO(), _use_new_zipfile_serialization=zipped, **options)
    stream.seek(0)
    return flow.load(stream)


@either_form
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_kind_of_value_loads(zipped, protocol):
    assert fingerprint(carried(checkpoint(torch), zipped, pickle_protocol=protocol)) == fingerprint(checkpoint(flow))


def training(library):
    nn = library.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))
    optimizer = library.optim.AdamW(model.parameters(), lr=0.01)
    return model, optimizer, library.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def train(library, model, optimizer, scheduler):
    for _ in range(2):
        optimizer.zero_grad()
        model(library.arange(32.0).view(2, 1, 4, 4).sin()).square().mean().backward()
        optimizer.step()
        scheduler.step()


@either_form
def test_training_goes_on_from_a_pytorch_checkpoint(zipped):
    torch.manual_seed(0)
    theirs, ours = training(torch), training(flow)
    train(torch, *theirs)
    for part, state in zip(ours, carried([part.state_dict() for part in theirs], zipped), strict=True):
        part.load_state_dict(state)
    train(torch, *theirs)
    train(flow, *ours)
    assert ours[2].get_last_lr() == pytest.approx([1e-4])
    for key, value in theirs[0].state_dict().items():
        assert_close(ours[0].state_dict()[key], value.numpy())


def test_our_state_dict_loads_into_the_same_pytorch_model(tmp_path):
    ours, theirs = training(flow)[0], training(torch)[0]
    flow.save(ours.state_dict(), tmp_path / "weights")
    with safetensors.safe_open(tmp_path / "weights", "pt") as file:
        theirs.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    for key, value in theirs.state_dict().items():
        assert_same(ours.state_dict()[key], value.numpy())


def opened_by_pytorch(obj, path, **options):
    flow.serialization.save_for_pytorch(obj, path)
    return torch.load(path, **options)


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_opens_what_is_saved_for_it(tmp_path, mmap):
    ours, theirs = training(flow), training(torch)
    train(flow, *ours)
    grid = flow.arange(12.0).view(3, 4)
    others = [grid, grid.t(), grid[1, ::2], flow.nn.Parameter(flow.ones(2)), flow.ones(0), grid[:, 1] * 1j]
    others += [flow.Size([2]), flow.int8, flow.device("cpu"), (None, 2**70, "é", 0.1), {}]
    state = [ours[0].state_dict(), ours[1].state_dict(), others]
    loaded = opened_by_pytorch(state, tmp_path / "state.pt", weights_only=True, mmap=mmap)
    theirs[0].load_state_dict(loaded[0])
    assert fingerprint(carried(loaded)) == fingerprint(state)
    assert loaded[2][0].data_ptr() == loaded[2][1].data_ptr()
    assert all(x.data_ptr() % 64 == 0 for x in loaded[0].values())
    whole, halves = opened_by_pytorch([grid, grid.view(flow.int16)[1]], tmp_path / "mixed.pt", mmap=mmap)
    assert (whole.tolist(), halves.tolist()) == (grid.tolist(), grid.view(flow.int16)[1].tolist())


def test_pytorch_opens_plain_values_and_the_tensors_in_them(tmp_path):
    weight = flow.tensor([1.5, 2.0])
    args = argparse.Namespace(weight=weight, dtype=flow.half, recent=collections.deque([weight[1]], 3))
    state = [PLAIN + MORE_PLAIN, args, args, weight]
    plain, args, again, weight = opened_by_pytorch(state, tmp_path / "state.pt", weights_only=False)
    assert repr(plain) == repr(PLAIN + MORE_PLAIN)
    assert (args is again, args.weight is weight, args.dtype) == (True, True, torch.half)
    assert (weight.tolist(), args.recent[0].item(), args.recent.maxlen) == ([1.5, 2.0], 2.0, 3)


def test_pytorchs_weights_only_takes_the_same_values_from_us_as_from_itself(tmp_path):
    values = [{1}, 1j, b"\xff", bytearray(b"a"), collections.Counter("aab"), argparse.Namespace(rate=0.1)]
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert opened_by_pytorch(values, tmp_path / "state.pt", weights_only=True) == values


def test_tensors_with_attributes_load_without_them():
    tensor, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    tensor.note = parameter.note = "x"
    assert fingerprint(carried([tensor, parameter])) == fingerprint([flow.ones(2), flow.nn.Parameter(flow.ones(2))])


def test_a_file_without_checksums_loads():
    torch.serialization.set_crc32_options(False)
    try:
        assert carried(torch.ones(2)).tolist() == [1, 1]
    finally:
        torch.serialization.set_crc32_options(True)


@either_form
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear.*state_dict"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(2).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda: torch.ones(2)._neg_view(), "negated"),
    ],
)
def test_what_minitensor_lacks_is_named(zipped, make, cause):
    with pytest.raises(LoadError, match=cause):
        carried(make(), zipped)


if __name__ == "__main__":
    for name, zipped in ("torch-zip.pt", True), ("torch-older.pt", False):
        path = ROOT / "tests/serialization/fixtures" / name
        torch.save(checkpoint(torch), path, _use_new_zipfile_serialization=zipped)
