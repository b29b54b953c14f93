"""`load(mmap=True)` leaves a remat device's tensors in their file, and `save` reads values from where they are."""

import errno
import gzip
import io
import json
import os
import struct
import zipfile

import pytest
import safetensors.numpy

import minitensor as flow
from minitensor.serialization import LoadError, packing, placement
from minitensor.vm import io as vm_io
from minitensor.vm.device import DeviceExecutor
from minitensor.vm.remat import casts
from tests.serialization.support import fingerprint, saved
from tests.serialization.test_torch_files import OLDER, ZIP, vector, zipped
from tests.support import run_python

N = 5000
UNIT = 20480  # the room that N floats take


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    for module in (packing, placement):
        monkeypatch.setattr(module, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(vm_io, "STAGE_BYTES", 6000)


@pytest.fixture
def state():
    return {name: flow.randn(N) for name in "abcd"}


@pytest.fixture
def path(tmp_path, state):
    flow.save(state, path := tmp_path / "weights")
    return path


def values(state):
    return {name: x.tolist() for name, x in state.items()}


def test_tensors_take_no_room_until_they_are_read_and_are_never_written_out(remat, path, state, monkeypatch):
    flow.remat.set_budget(UNIT)
    monkeypatch.setattr(DeviceExecutor, "write_out", None)
    loaded = flow.load(path, remat, mmap=True)
    assert flow.remat.stats().peak == 0 and not flow.remat.is_in_memory(loaded["a"])
    for _ in range(2):
        assert [(x.device, x[N - 1].item()) for x in loaded.values()] == [(remat, x[-1].item()) for x in state.values()]
    assert values(loaded) == values(state)


@pytest.mark.parametrize(("stored", "used"), [(flow.bfloat16, flow.float32), (flow.float32, flow.float16)], ids=str)
def test_a_cast_leaves_a_tensor_in_its_file(no_budget, tmp_path, state, stored, used, monkeypatch):
    monkeypatch.setattr(casts, "_CHUNK", 1500)
    flow.save(state := {name: x.to(stored) for name, x in state.items()}, path := tmp_path / "weights")
    expected = {name: x.to(used) for name, x in state.items()}
    flow.remat.set_budget(UNIT)
    loaded = {name: x.to(used) for name, x in flow.load(path, "cpu+remat", mmap=True).items()}
    assert flow.load(io.BytesIO(saved(loaded["a"][7:4001])), "cpu").tolist() == expected["a"][7:4001].tolist()
    assert flow.remat.stats().peak == 0
    assert values(loaded) == values(expected)
    assert flow.remat.stats().bytes_written == 0


def test_a_tensor_that_is_cast_again_is_read_in(no_budget, path):
    weight = flow.load(path, "cpu+remat", mmap=True)["a"]
    first = weight.half()
    assert not flow.remat.is_in_memory(weight)
    assert flow.equal(weight.half(), first) and flow.remat.is_in_memory(weight)


def test_a_write_changes_the_tensor_and_not_the_file(remat, path, state):
    file, loaded = path.read_bytes(), flow.load(path, remat, mmap=True)
    weight, earlier = flow.nn.Parameter(loaded["b"]), loaded["a"] * 2
    loaded["a"][1:].zero_()
    with flow.no_grad():
        weight.neg_()
    for x in (loaded["a"], weight, earlier):
        flow.remat.evict(x)
    assert loaded["a"].tolist() == [state["a"][0].item()] + [0] * (N - 1)
    assert (weight.tolist(), earlier.tolist()) == ((-state["b"]).tolist(), (state["a"] * 2).tolist())
    assert path.read_bytes() == file


def test_a_model_trains_from_a_file_to_the_same_bits(plain, remat, tmp_path):
    def train(device, **options):
        model = flow.nn.Sequential(flow.nn.Linear(64, 64), flow.nn.BatchNorm1d(64)).to(device)
        model.load_state_dict(flow.load(tmp_path / "model", device, **options))
        model(flow.arange(256.0).view(4, 64).to(device)).exp().sum().backward()
        flow.optim.SGD(model.parameters(), lr=0.1).step()
        return values(model.state_dict())

    flow.save(flow.nn.Sequential(flow.nn.Linear(64, 64), flow.nn.BatchNorm1d(64)).state_dict(), tmp_path / "model")
    assert train(remat, mmap=True) == train(plain)


def test_views_ties_empty_tensors_and_arrays_load_as_without_it(remat, tmp_path):
    grid = flow.randn(60, 50)
    apart = flow.randn(N)
    state = [grid, grid.t(), grid[3], apart[:9], apart[-9:], flow.empty(0, 3), flow.tensor(True), grid.numpy()]
    flow.save(state, tmp_path / "views")
    loaded = flow.load(tmp_path / "views", remat, mmap=True)
    assert saved(loaded) == saved(flow.load(tmp_path / "views", remat))
    assert [x.tolist() for x in loaded] == [x.tolist() for x in state]


@pytest.mark.parametrize("file", [ZIP, OLDER], ids=["zip", "older"])
def test_pytorchs_files_are_left_in_place_too(remat, tmp_path, file):
    (path := tmp_path / "model.pt").write_bytes(file)
    loaded = flow.load(path, remat, mmap=True)
    assert flow.remat.stats().peak == 0
    assert fingerprint(loaded) == fingerprint(flow.load(path, remat))


def test_so_are_plain_safetensors_files_and_shards(remat, tmp_path, state):
    for name, x in state.items():
        safetensors.numpy.save_file({name: x.numpy()}, tmp_path / name)
    (tmp_path / "index").write_text(json.dumps({"weight_map": {name: name for name in state}}))
    loaded = flow.load(tmp_path / "index", remat, mmap=True)
    assert flow.remat.stats().peak == 0 and values(loaded) == values(state)


def test_what_cannot_stay_in_the_file_is_read_at_once(plain, remat, path, state):
    with gzip.open(packed := path.with_name("gz"), "wb") as stream:
        stream.write(path.read_bytes())
    (deflated := path.with_name("zip")).write_bytes(zipped(vector(), struct.pack("<2f", 1, 2), zipfile.ZIP_DEFLATED))
    with gzip.open(packed) as stream:
        loaded = [flow.load(stream, remat, mmap=True), flow.load(path, plain, mmap=True)]
    loaded.append(flow.load(path, lambda storage, place: storage.to(device=remat), mmap=True))
    pair = flow.load(deflated, remat, mmap=True)
    for file in (packed, path, deflated):
        file.write_bytes(b"")
    assert [*map(values, loaded), pair.tolist()] == [values(state)] * 3 + [[1, 2]]


def test_damage_is_found_at_once(no_budget, path):
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(LoadError, match="tensor 'd' do not match their checksum"):
        flow.load(path, "cpu+remat", mmap=True)


def test_a_flipped_byte_in_a_zip_archive_is_a_load_error_or_harmless(no_budget, path):
    file = zipped(vector(), struct.pack("<2f", 1, 2))
    for position in range(len(file)):
        path.write_bytes(file[:position] + bytes([file[position] ^ 0x11]) + file[position + 1 :])
        os.utime(path, (0, 0))
        try:
            assert flow.load(path, "cpu+remat", mmap=True).tolist() == [1, 2]
        except LoadError:
            continue


def test_a_file_that_is_cut_short_during_the_load_is_a_load_error(no_budget, path, monkeypatch):
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: os.truncate(path, 10_000) or read(*arguments))
    with pytest.raises(LoadError, match="weights': it changed while it was being read"):
        flow.load(path, "cpu+remat", mmap=True)


@pytest.mark.parametrize("change", [os.unlink, lambda path: flow.save(0, path)], ids=["removed", "replaced"])
def test_the_path_is_free_for_other_uses(remat, path, state, change):
    loaded = flow.load(path, remat, mmap=True)
    change(path)
    assert values(loaded) == values(state)


def test_tensors_can_be_saved_over_their_own_file(remat, path, state):
    loaded = flow.load(path, remat, mmap=True)
    flow.save(loaded, path)
    assert values(flow.load(path)) == values(loaded) == values(state)


@pytest.mark.parametrize("length", [0, 1, 2], ids=["emptied", "same size", "longer"])
def test_a_write_in_place_is_an_error_that_names_the_file_and_spoils_nothing_else(remat, path, state, length):
    loaded = flow.load(path, remat, mmap=True)
    written = loaded["b"].add_(1)
    path.write_bytes(bytes(length * path.stat().st_size))
    for use in (flow.Tensor.tolist, flow.Tensor.neg_, saved):
        with pytest.raises(OSError, match=f"{path}' has been written to since it was loaded"):
            use(loaded["a"])
    assert (loaded["a"]._version, flow.remat.stats().live) == (0, UNIT)
    assert written.tolist() == (state["b"] + 1).tolist()


def test_a_write_that_follows_at_once_is_seen_too(no_budget, tmp_path):
    old, new, path = saved(flow.zeros(1)), saved(flow.ones(1)), tmp_path / "small"
    for _ in range(10):
        path.write_bytes(old)
        loaded = flow.load(path, "cpu+remat", mmap=True)
        path.write_bytes(new)
        with pytest.raises(OSError, match="has been written to"):
            loaded.item()


def test_a_failed_read_names_the_file_and_may_be_tried_again(remat, path, state, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    loaded = flow.load(path, remat, mmap=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"Input/output error: '{path}'"):
        patch.setattr(os, "preadv", fail)
        loaded["a"] + 1
    assert values(loaded) == values(state)


def test_one_descriptor_serves_a_file_and_closes_with_its_last_tensor(no_budget, path, without_gc):
    before = len(os.listdir("/dev/fd"))
    loaded = flow.load(path, "cpu+remat", mmap=True)
    assert len(os.listdir("/dev/fd")) == before + 1
    del loaded
    flow.remat.stats()
    assert len(os.listdir("/dev/fd")) == before


def test_save_reads_what_is_off_the_device_from_where_it_is(remat, path, state):
    def files(tensors):
        return saved([tensors, tensors["a"][7:]]), saved(tensors["b"][7:])

    spilled = {name: x.to(remat) for name, x in state.items()}
    expected = files(spilled)
    for x in spilled.values():
        flow.remat.evict(x)
    flow.remat.reset_stats()
    assert files(spilled) == files(flow.load(path, remat, mmap=True)) == expected
    assert flow.remat.stats().peak == 0


def test_save_reports_a_gpus_fault_though_its_result_was_spilled(cuda, no_budget):
    result = flow.ones(4, device="cuda+remat").index_select(0, flow.tensor([7]))
    flow.remat.evict(result)
    with pytest.raises(IndexError, match="index 7"):
        saved(result)


def test_a_forked_child_and_a_handler_at_exit_read_the_file_too(tmp_path):
    code = f"""
        import atexit, io, os, signal, minitensor as flow
        signal.alarm(60)
        flow.save(flow.ones(1 << 20), path := {str(tmp_path / "ones")!r})

        def report():
            flow.save(x, stream := io.BytesIO())
            print(flow.load(io.BytesIO(stream.getvalue())).sum().item(), flush=True)

        x = flow.load(path, "cpu+remat", mmap=True)
        atexit.register(report)
        if child := os.fork():
            os.waitpid(child, 0)
    """
    assert run_python(code) == "1048576.0\n" * 2
