"""`save` and `load` go entry by entry, so they keep to a budget and do not raise its floor."""

import io

import pytest

import minitensor as flow
from minitensor.serialization import packing, placement
from tests.serialization.support import fingerprint, peaks, saved
from tests.serialization.test_torch_files import vector, zipped

N = 1 << 14
UNIT = 4 * N


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (packing, placement):
        monkeypatch.setattr(module, "CHUNK_BYTES", UNIT // 4)


def test_no_whole_copy_is_made_in_main_memory(remat, without_gc):
    state = {str(n): flow.full([N], float(n)).to(remat) for n in range(4)}
    expected = [x.tolist() for x in state.values()]
    flow.remat.set_budget(4 * UNIT)
    assert peaks(lambda: saved(state))[0] <= (UNIT // 4 if remat.type == "cuda" else 0)
    file = saved(state)
    state.clear()
    assert peaks(lambda: flow.load(io.BytesIO(file)))[0] <= (4 * UNIT if remat.type == "cpu" else 0)
    assert [x.tolist() for x in flow.load(io.BytesIO(file)).values()] == expected


@pytest.mark.parametrize("shape", [(2, 8, 32, 32), (1, 2, 96, 96)])
def test_tensors_in_any_order_are_saved_with_no_room_for_a_copy(plain, remat, shape):
    images, weight = flow.randn(shape).to(remat), flow.randn(shape[1], shape[1], 1, 1).to(remat)
    with flow.no_grad():
        state = [flow.conv2d(images, weight), images.permute(3, 1, 0, 2), weight[:, :1].expand(-1, 3000, 1, 1)]
    expected = fingerprint([x.to(plain) for x in state])
    flow.remat.set_budget(flow.remat.stats().live)
    assert fingerprint(flow.load(io.BytesIO(saved(state)), plain)) == expected


def test_a_checkpoint_loads_beside_its_model_in_little_more_than_the_models_room(remat):
    model = flow.nn.Sequential(*(flow.nn.Linear(128, 128, bias=False) for _ in range(4))).to(remat)
    file, expected = saved(model.state_dict()), fingerprint(model.state_dict())
    with flow.no_grad():
        for weight in model.parameters():
            weight.zero_()
    flow.remat.set_budget(5 * UNIT)
    flow.remat.reset_stats()
    model.load_state_dict(flow.load(io.BytesIO(file)))
    assert flow.remat.stats().peak <= 5 * UNIT
    flow.remat.set_budget(None)
    assert fingerprint(model.state_dict()) == expected


def test_a_pytorch_file_goes_straight_to_its_device(remat, without_gc):
    file = zipped(vector(N, length=N), flow.arange(float(N)).numpy().tobytes())
    assert peaks(lambda: flow.load(io.BytesIO(file), remat))[0] == (UNIT if remat.type == "cpu" else 0)
    assert flow.load(io.BytesIO(file), remat).tolist() == list(range(N))


def test_arrays_come_back_writable_whatever_the_device(remat):
    assert flow.load(io.BytesIO(saved(flow.ones(2).numpy())), remat).flags.writeable
