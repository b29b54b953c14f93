import threading
import weakref

import pytest

import minitensor as flow
from minitensor.autograd.graph import save_on_cpu, saved_tensors_hooks
from tests import nets
from tests.support import assert_same, bits, memory_of


class Product(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * y, g * x


def leaves(device="cpu"):
    return [flow.full([2], value, device=device, requires_grad=True) for value in (2.0, 3.0)]


def logging(packed):
    return saved_tensors_hooks(lambda x: packed.append(x.tolist()) or x.clone(), lambda x: x)


@pytest.mark.parametrize(("multiply", "order"), [(flow.mul, [3, 2]), (Product.apply, [2, 3])])
def test_each_saved_tensor_is_packed_once_in_the_order_of_the_peers(multiply, order, plain):
    (x, y), packed = leaves(plain), []
    with logging(packed):
        z = multiply(x, y)
    z.sum().backward()
    assert [values[0] for values in packed] == order
    assert (x.grad.tolist(), y.grad.tolist()) == ([3, 3], [2, 2])


def test_only_the_innermost_block_of_the_same_thread_applies():
    (x, _), outer, inner = leaves(), [], []
    with logging(outer):
        with logging(inner):
            x.log()
            (thread := threading.Thread(target=x.log)).start()
            thread.join()
        x.sqrt(), x.sqrt()
    x.log()
    assert (len(outer), len(inner)) == (2, 1)


def test_the_tensor_is_freed_and_the_packed_object_lasts_until_backward(without_gc):
    class Box:
        def __init__(self, x):
            self.values = x.tolist()
            boxes.add(self)

    boxes, (x, _) = weakref.WeakSet(), leaves()
    with saved_tensors_hooks(Box, lambda box: flow.tensor(box.values)):
        storage = weakref.ref((middle := x + 1).untyped_storage())
        y = middle.log().sum()
    del middle
    assert (storage(), len(boxes)) == (None, 1)
    y.backward()
    assert (len(boxes), x.grad.tolist()) == (0, [pytest.approx(1 / 3)] * 2)


def test_a_hook_that_returns_its_tensor_makes_no_cycle(without_gc):
    with saved_tensors_hooks(lambda x: x, lambda x: x):
        storage = weakref.ref(leaves()[0].exp().untyped_storage())
    assert storage() is None


@pytest.mark.parametrize(("answer", "found"), [(lambda x: 0, "int"), (lambda x: x[:1], r"float32\[1\] on cpu")])
def test_an_unpack_hook_must_return_the_like_of_what_was_saved(answer, found):
    with saved_tensors_hooks(lambda x: x, answer):
        y = leaves()[0].exp().sum()
    with pytest.raises(
        RuntimeError, match=f"exp's out, a float32.2. tensor on cpu, but the unpack hook returned {found}"
    ):
        y.backward()


@pytest.mark.parametrize("hooks", [(flow.detach, flow.detach), (lambda x: x.detach().numpy(), flow.from_numpy)])
def test_a_write_to_a_tensor_that_was_saved_through_hooks_is_an_error_even_once_it_is_gone(hooks):
    middle = leaves()[0] + 1
    with saved_tensors_hooks(*hooks):
        y = middle.log().sum()
    middle += 1
    del middle
    with pytest.raises(RuntimeError, match=r"log's x.* modified by an inplace"):
        y.backward()


def test_second_derivatives_go_through_the_hooks():
    x, _ = leaves()
    with logging(packed := []):
        (first,) = flow.autograd.grad((x * x * x).sum(), x, create_graph=True)
    first.sum().backward()
    assert_same(x.grad, [12, 12])
    assert len(packed) > 4


def test_hooks_must_be_callable():
    with pytest.raises(TypeError, match="callable"):
        saved_tensors_hooks(None, print)


@pytest.fixture(params=["cuda", "cuda+remat", "cpu+remat"])
def away(request):
    """A device from which `save_on_cpu` moves things."""
    if "cuda" in request.param:
        request.getfixturevalue("cuda")
    return flow.empty(0, device=request.param).device


def in_use(device):
    return flow.remat.stats(device).live if device.rematable else memory_of(device).memory_allocated()


def test_save_on_cpu_gives_the_same_bits(away):
    def on_cpu(model, x):
        with save_on_cpu(pin_memory=True):
            return model(x)

    assert nets.train(away, forward=on_cpu) == nets.train(away)


def test_save_on_cpu_moves_one_storage_for_three_views_and_no_weight(away, without_gc, monkeypatch):
    from minitensor.autograd import offloading

    made, make = [], offloading._HostCopy
    monkeypatch.setattr(
        offloading, "_HostCopy", lambda storage, *rest: made.append(storage.nbytes()) or make(storage, *rest)
    )
    weight = flow.nn.Parameter(flow.rand(3, 2048).to(away))
    before = in_use(away)
    with save_on_cpu():
        a, b, c = weight + 1
        loss = (a * b).sum() + c.log().sum() + weight.t().log().sum()
    del a, b, c
    assert made == [weight.nbytes]
    assert in_use(away) - before < 4096
    loss.backward()
    offloaded, weight.grad = weight.grad, None
    a, b, c = weight + 1
    ((a * b).sum() + c.log().sum() + weight.t().log().sum()).backward()
    assert bits([offloaded]) == bits([weight.grad])


def test_save_on_cpu_moves_only_the_batch_out_of_a_data_set(cuda, without_gc):
    data, weight = flow.rand(64, 1023, device=cuda), flow.ones(1023, device=cuda, requires_grad=True)
    with save_on_cpu():
        loss = (data[5] * weight).sum()
    flow.cuda.reset_peak_memory_stats()
    loss.backward()
    assert flow.cuda.max_memory_allocated() < 1.2 * data.nbytes
    assert_same(weight.grad, data[5])


def test_save_on_cpu_copies_beside_the_kernels_and_fetches_ahead(emulate, monkeypatch):
    gpu, log = emulate().gpu(0), []
    x = flow.ones(2048, device="cuda", requires_grad=True)
    compute = flow.cuda.gpus.executor_of("test", None).streams.compute
    copy, wait = gpu.copy, gpu.wait_event
    monkeypatch.setattr(gpu, "copy", lambda *args: log.append((args[3], args[4] != compute)) or copy(*args))
    monkeypatch.setattr(gpu, "wait_event", lambda on, event: (on == compute and log.append("wait")) or wait(on, event))
    with save_on_cpu():
        y = x.tanh().tanh()
        assert log == [("to_host", True)] * 2
    x.register_hook(lambda g: log.append("done"))
    y.register_hook(lambda g: log.clear())
    y.sum().backward()
    assert log == [("to_device", True), "wait", ("to_device", True), "wait", "done"]


def test_a_write_that_races_the_copy_is_an_error(cuda):
    with save_on_cpu():
        middle = flow.ones(2048, device=cuda, requires_grad=True) + 1
        y = middle.log().sum()
        middle += 1
        del middle
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.backward()


def test_one_save_on_cpu_for_many_steps_remembers_none_of_them(without_gc):
    data, weight = flow.rand(5, 4, device="cpu+remat"), flow.ones(4, device="cpu+remat", requires_grad=True)
    on_cpu = save_on_cpu()
    for row in data:
        with on_cpu:
            loss = (row * weight).sum()
        loss.backward()
    assert not any(on_cpu._offloader._copies.values())


def test_save_on_cpu_leaves_cpu_tensors_where_they_are():
    with save_on_cpu():
        y = flow.ones(2048, requires_grad=True).exp()
    assert y.grad_fn.saved["out"].packed.untyped_storage() is y.untyped_storage()
