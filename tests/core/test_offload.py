import copy
import errno
import io
import os
import pickle
import signal
import sys
import weakref

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from tests import nets
from tests.support import assert_same, bits, memory_of, run_python, start_python

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("without_gc")


@pytest.fixture
def pooled(plain, request):
    """A device whose allocator shares out blocks, as the emulator's otherwise does not."""
    if plain.type == "cuda" and not os.environ.get("MINITENSOR_TEST_GPU"):
        request.getfixturevalue("emulate")(pooling=True)
    memory_of(plain).empty_cache()
    return plain


@pytest.mark.parametrize("shape", [(), (0, 3), (300, 1000)])
@pytest.mark.parametrize("dtype", [flow.float32, flow.float16, flow.int64])
def test_live_bytes_fall_at_once_and_values_come_back(shape, dtype, plain):
    x, memory = (flow.rand(shape) * 100).to(dtype).to(plain), memory_of(plain)
    expected, before = bits([x]), memory.memory_allocated()
    for _ in range(3):
        assert x.offload() is x.offload() is x
        assert (x.is_offloaded(), x.device, x.shape, x.dtype) == (True, plain, shape, dtype)
        assert before - memory.memory_allocated() == -(-x.nbytes // 512) * 512
        assert not x.load().load().is_offloaded()
        assert memory.memory_allocated() == before
    assert bits([x]) == expected


@pytest.mark.parametrize("suffix", ["", "+remat"])
def test_views_gradients_hooks_and_non_leaves_follow(suffix, plain):
    x, seen, deleted = flow.rand(40, 50).to(f"{plain}{suffix}").requires_grad_(), [], []
    x.register_hook(lambda g: seen.append(1))
    y = x.exp()
    view, expected = y.t()[3::2], bits([y, y.t()[3::2]])
    y._register_storage_delete_hook(lambda: deleted.append(1))
    y.sum().backward(retain_graph=True)
    view.offload(), x.offload()
    assert y.is_offloaded() and y.detach().is_offloaded() and not x.grad.is_offloaded()
    y.load(), x.load()
    assert (bits([y, view]), view.stride(), deleted) == (expected, (2, 50), [])
    y.sum().backward()
    assert (bits([x.grad]), seen) == (bits([y * 2]), [1, 1])
    del y, view
    assert deleted == [1]


def test_a_weight_leaves_a_remat_device_though_a_result_depends_on_it(remat):
    weight = flow.arange(2048.0).to(remat)
    result = weight.expand(4, -1) * 2
    weight.offload()
    assert flow.remat.stats().live == result.nbytes
    weight.load().zero_()
    flow.remat.evict(result)
    assert_same(result[3], np.arange(2048) * 2)
    assert (flow.remat.stats().replays, flow.remat.stats().spills) == (1, 0)


def test_a_result_that_lies_channels_last_comes_back_so(plain):
    y = nn.functional.max_pool2d(nets.batch(plain)[0], 1)
    expected, tag = bits([y]), y._storage.vm.tag
    assert (bits([y.offload().load()]), y._storage.vm.tag) == (expected, tag) and tag


USES = [
    lambda x: x + 1,
    lambda x: x.add_(1),
    lambda x: x.new_ones(4).copy_(x),
    lambda x: x[0].item(),
    lambda x: x.tolist(),
    lambda x: x.numpy(force=True),
    lambda x: x.to("cpu", copy=True),
    lambda x: x.data_ptr(),
    lambda x: flow.save(x, io.BytesIO()),
    lambda x: copy.deepcopy(x),
    lambda x: pickle.dumps(x),
]


@pytest.mark.parametrize("suffix", ["", "+remat"])
def test_any_use_is_a_clear_error_that_spoils_nothing(suffix, plain):
    x = flow.arange(4.0).to(f"{plain}{suffix}").offload()
    for use in USES:
        with pytest.raises(RuntimeError, match=r"offloaded; call load\(\)"):
            use(x)
    assert "<offloaded float32[4]>" in repr(x)
    assert (x._version, x.load().tolist()) == (0, [0, 1, 2, 3])


def test_updating_an_offloaded_remat_tensor_says_that_it_is_offloaded(remat):
    with pytest.raises(RuntimeError, match=r"offloaded; call load\(\)"):
        flow.ones(4, device=remat).offload().add_(flow.ones(4, device=remat))


def test_memory_that_numpy_can_see_is_refused():
    x = flow.ones(4)
    array = x.numpy()
    for shared in (x, flow.from_numpy(np.ones(4))):
        with pytest.raises(RuntimeError, match="shares its memory with an array"):
            shared.offload()
    del array
    assert x.offload().is_offloaded()


def test_a_pinned_tensor_comes_back_pinned(cuda):
    assert flow.ones(4).pin_memory().offload().load().is_pinned()


def test_a_module_and_an_optimizer_move_between_steps(plain):
    def run(move):
        model, memory = nets.residual_net(2).to(plain), memory_of(plain)
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(2):
            model(nets.batch(plain)[0]).sum().backward()
            optimizer.step()
            if move:
                assert optimizer.offload().is_offloaded() and not model.is_offloaded()
                assert model.offload().is_offloaded() and memory.memory_allocated() == before
                with pytest.raises(RuntimeError, match="offloaded"):
                    optimizer.step()
                assert not model.load().is_offloaded() and not optimizer.load().is_offloaded()
        return bits(model.state_dict().values())

    before = memory_of(plain).memory_allocated()
    assert run(move=True) == run(move=False)


@pytest.mark.parametrize("name", ["load", "offload", "is_offloaded"])
def test_a_modules_member_may_take_the_name_of_one_of_these_methods(name):
    with_buffer, with_parameter, with_child = nn.Module(), nn.Module(), nn.Module()
    with_buffer.register_buffer(name, buffer := flow.ones(2))
    setattr(with_parameter, name, parameter := nn.Parameter(flow.ones(2)))
    setattr(with_child, name, child := nn.Linear(2, 2))
    for module, member in (with_buffer, buffer), (with_parameter, parameter), (with_child, child):
        assert getattr(module, name) is member
        assert nn.Module.is_offloaded(nn.Module.offload(module))
        assert not nn.Sequential(module).load().is_offloaded()
        with pytest.raises(KeyError, match="already exists"):
            module.add_module(name, None) if member is buffer else module.register_buffer(name, None)
        delattr(module, name)
        assert module.offload().load() is module


def test_reserved_bytes_fall_only_when_a_whole_block_is_free(pooled):
    memory = memory_of(pooled)
    model = nn.Sequential(nn.Linear(768, 4096), nn.Linear(4096, 4096))
    expected = bits(model.parameters())
    model.to(pooled)
    tiny, neighbour = flow.ones(8, device=pooled), flow.ones(8, device=pooled)
    memory.empty_cache()
    reserved = [memory.memory_reserved()]
    for thing in (model, tiny):
        thing.offload()
        memory.empty_cache()
        reserved.append(memory.memory_reserved())
    assert (reserved[0] - reserved[1], reserved[1] - reserved[2]) == ((12 + 64) * MIB, 0)
    assert bits(model.load().parameters()) == expected
    assert_same(tiny.load(), neighbour)


def test_the_freed_block_may_be_used_at_once(pooled):
    x = flow.arange(5000.0, device=pooled)
    address = x.data_ptr()
    x.offload()
    other = flow.zeros(5000, device=pooled)
    assert other.data_ptr() == address
    assert_same(x.load(), np.arange(5000))


def test_a_full_disk_moves_nothing(monkeypatch):
    model, write, calls = nn.Linear(100, 100), os.pwrite, []

    def failing(*arguments):
        if calls:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return calls.append(1) or write(*arguments)

    expected = bits(model.parameters())
    monkeypatch.setattr(os, "pwrite", failing)
    with pytest.raises(OSError, match=r"cannot move 400 B to a temporary file in .*: No space left.*set_spill"):
        model.offload()
    assert (model.is_offloaded(), bits(model.parameters())) == (False, expected)


def test_no_memory_on_either_side_loses_nothing(emulate, monkeypatch):
    gpu = emulate(total_memory=3 * MIB).gpu(0)
    x = flow.ones(MIB // 2, device="cuda")
    with monkeypatch.context() as patch, pytest.raises(flow.OutOfMemoryError, match="pinned"):
        patch.setattr(gpu._machine.pinned_memory, "allocate", lambda size: None)
        x.offload()
    x.offload()
    other = flow.empty(MIB // 2, device="cuda")
    with pytest.raises(flow.OutOfMemoryError):
        x.load()
    del other
    assert x.is_offloaded() and x.load().sum().item() == MIB // 2


def test_many_tensors_share_one_file_which_shrinks_and_closes(fresh_spill):
    def open_files():
        return set(os.listdir("/dev/fd"))

    before, tensors = len(open_files()), [flow.full([1000], float(n)).offload() for n in range(2000)]
    assert len(open_files()) <= before + 1
    stream = tensors[0]._storage.vm.memory.backing._extent._file.stream
    size = os.fstat(stream.fileno()).st_size
    assert [x.load()[-1].item() for x in tensors[:99:-1]] == list(range(1999, 99, -1))
    assert os.fstat(stream.fileno()).st_size <= size / 4
    del tensors, stream
    assert len(open_files()) <= before


def test_a_remat_tensor_comes_back_at_once_as_a_root_and_gives_up_its_copy(remat, without_gc):
    x = flow.ones(2048, device=remat).offload()
    backing = weakref.ref(x._storage.vm.memory.backing)
    x.load()
    assert (backing(), flow.remat.is_in_memory(x), x._storage.vm.memory.value.is_root) == (None, True, True)


def test_offloaded_tensors_in_a_cycle_are_collected_quietly():
    code = """
        import gc, sys, minitensor as flow
        sys.unraisablehook = lambda unraisable: print(unraisable.exc_value)
        (cycle := [flow.ones(9).offload()]).append(cycle)
        del cycle
        gc.collect()
    """
    assert run_python(code) == ""


def test_a_killed_process_leaves_no_file(tmp_path):
    code = "import minitensor as flow, time; x = flow.ones(9999).offload(); print(flush=True); time.sleep(60)"
    with start_python(code, env={"TMPDIR": tmp_path}) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL and not list(tmp_path.iterdir())


def test_a_forked_child_and_its_parent_do_not_overwrite_each_other():
    output = run_python("""
        import os, minitensor as flow
        x, (read, write) = flow.ones(5000).offload(), os.pipe()
        if not (child := os.fork()):
            os.read(read, 1)
            print(x.load().sum().item(), flush=True)
            os._exit(0)
        x.load()
        y = flow.zeros(5000).offload()
        os.write(write, b"!")
        os.waitpid(child, 0)
    """)
    assert output == "5000.0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux makes holes in a file")
def test_disk_space_returns_from_the_middle_of_the_file_and_once_a_forked_child_has_ended(fresh_spill):
    def blocks():
        return os.fstat(kept._storage.vm.memory.backing._extent._file.stream.fileno()).st_blocks * 512

    read, write = os.pipe()
    inherited, kept = flow.ones(MIB // 4).offload(), flow.ones(1).offload()
    before = blocks()
    if not (child := os.fork()):
        os.read(read, 1), os._exit(0)
    inherited.load(), flow.ones(MIB).offload()
    while_it_lives = blocks()
    os.write(write, b"!"), os.waitpid(child, 0), os.close(read), os.close(write)
    flow.ones(1).offload()
    assert while_it_lives == before and blocks() <= 4 * (before - MIB)


@pytest.mark.slow
def test_past_four_gibibytes(plain):
    count, memory = 2**32 + 4096, memory_of(plain)
    x = flow.empty(count, dtype=flow.uint8, device=plain)
    places = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, count - 1]
    for value, place in enumerate(places):
        x[place] = value + 1
    before = memory.memory_allocated()
    x.offload()
    assert before - memory.memory_allocated() == count
    assert [x.load()[place].item() for place in places] == [1, 2, 3, 4, 5, 6]
    del x
    memory.empty_cache()
