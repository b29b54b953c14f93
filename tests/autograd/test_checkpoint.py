import collections
import contextlib
import copy
import functools
import io
import pickle

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential
from tests import nets
from tests.support import bits, calls_of, memory_of


def directly(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_same_either_way(program):
    """`program(call)` gives tensors, and makes the calls that may be checkpointed through `call`."""
    results = [bits(flow.manual_seed(0) and program(call)) for call in (directly, checkpoint)]
    assert results[0] == results[1]


def leaf(device="cpu", *shape):
    return flow.rand(shape or 5).to(device).requires_grad_()


def by_block(call):
    return lambda model, x: functools.reduce(lambda x, block: call(block, x), model, x)


def test_training_has_the_same_weights_running_statistics_and_next_draw(plain):
    assert nets.train(plain, forward=by_block(checkpoint)) == nets.train(plain)


@pytest.mark.parametrize("segments", [1, 2, 3, 7])
def test_sequential(segments):
    assert nets.train("cpu", forward=lambda model, x: checkpoint_sequential(model, segments, x)) == nets.train("cpu")


def test_a_segment_may_start_by_overwriting_its_input():
    def program(call):
        x = leaf()
        call(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 5)), x - 0.5).exp().sum().backward()
        return [x.grad]

    assert_same_either_way(program)


def test_it_combines_with_a_budget_and_with_save_on_cpu(plain, remat):
    def on_cpu(model, x):
        with flow.autograd.graph.save_on_cpu():
            return by_block(checkpoint)(model, x)

    nets.train(remat, forward=on_cpu)
    flow.remat.set_budget(flow.remat.stats().floor)
    assert nets.train(remat, forward=on_cpu) == nets.train(plain)


def test_the_users_own_generator_is_repeated_and_left_alone(plain):
    def program(call):
        generator, x = flow.Generator().manual_seed(1), leaf(plain)

        def noisy(x):
            flow.manual_seed(5)
            return nn.functional.dropout(x * flow.rand(5, generator=generator, device=plain)).exp()

        y = call(noisy, x)
        between = flow.rand(2), flow.rand(2, generator=generator)
        y.sum().backward()
        return [x.grad, *between, flow.rand(2), flow.rand(2, generator=generator)]

    assert_same_either_way(program)


def test_autocast_is_repeated_with_its_disabled_part_and_its_cached_casts(plain):
    def program(call):
        layer, x = nn.Linear(8, 8).to(plain), leaf(plain, 4, 8)

        def mixed(x):
            x = layer(x).tanh()
            with flow.autocast(plain.type, enabled=False):
                x = layer(x.float()).tanh()
            return layer(x).tanh()

        with flow.autocast(plain.type):
            y = call(mixed, layer(x))
        y.float().sum().backward()
        return [y, x.grad, layer.weight.grad]

    assert_same_either_way(program)


def test_nesting_grad_two_backwards_and_second_derivatives(plain):
    def program(call):
        x, w = leaf(plain), leaf(plain)

        def inner(x):
            return nn.functional.dropout((x * w).tanh(), 0.2) * x

        y = call(lambda x: call(inner, call(inner, x.exp())).sigmoid(), x).sum()
        first = flow.autograd.grad(y, (x, w), create_graph=True)
        y.backward(retain_graph=True)
        y.backward(retain_graph=True)
        (first[0] * first[1]).sum().backward()
        return [*first, x.grad, w.grad]

    assert_same_either_way(program)


def test_the_function_may_call_backward_itself():
    def program(call):
        x = leaf()

        def force(x):
            return flow.autograd.grad(x.tanh().exp().sum(), x, create_graph=True)[0].exp()

        call(force, x * 2).sum().backward()
        return [x.grad]

    assert_same_either_way(program)


@pytest.mark.parametrize("use_reentrant", [None, True, False])
def test_keywords_containers_and_inputs_that_need_no_gradient(use_reentrant):
    Pair = collections.namedtuple("Pair", "first second")
    weight, (a, b, c) = leaf(), flow.rand(3, 5)

    def function(features, *, named, function):
        return {"out": function(sum(features) * weight * named["pair"].second), "count": len(features)}

    features = [a, b]
    result = checkpoint(function, features, named={"pair": Pair(0, c)}, function=flow.exp, use_reentrant=use_reentrant)
    features.append(c)
    result["out"].sum().backward()
    expected = flow.autograd.grad(((a + b) * weight * c).exp().sum(), weight)
    assert (bits([weight.grad]), result["count"]) == (bits(expected), 2)


def test_a_function_with_its_own_gradient_runs_once_more(plain):
    counts = collections.Counter()

    class Relu(flow.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            counts["forward"] += 1
            ctx.save_for_backward(y := x.relu())
            return y

        @staticmethod
        def backward(ctx, g):
            counts["backward"] += 1
            return g * (ctx.saved_tensors[0] > 0)

    def program(call):
        y = call(Relu.apply, (x := leaf(plain)) - 0.5).exp()
        y.sum().backward()
        return [y, x.grad]

    assert_same_either_way(program)
    assert counts == {"forward": 3, "backward": 2}


@pytest.mark.parametrize(("early_stop", "expected"), [(True, ["exp"]), (False, ["exp", "matmul", "add"])])
def test_the_rerun_stops_before_an_op_whose_inputs_are_all_that_is_wanted(early_stop, expected):
    x, w = leaf("cpu", 2, 2), leaf("cpu", 2, 2)
    y = checkpoint(lambda x: x.exp() @ w + 1, x, early_stop=early_stop)
    assert calls_of(lambda: y.backward(w.detach()))[: len(expected) + 1] == [*expected, "permute"]


def test_sixteen_blocks_need_their_boundaries_and_one_block(plain, without_gc):
    def block(x):
        for _ in range(8):
            x = x.tanh()
        return x

    def peak(call):
        x, memory = leaf(plain, 4096), memory_of(plain)
        memory.reset_peak_memory_stats()
        before = memory.memory_allocated()
        by_block(call)([block] * 16, x).sum().backward()
        assert memory.memory_allocated() - before == x.nbytes
        return (memory.max_memory_allocated() - before) / x.nbytes

    assert peak(checkpoint) <= 16 + 8 + 4 < 16 * 8 <= peak(directly)


@pytest.mark.parametrize("change", [lambda w: w.add_(1), lambda w: w[0].zero_(), lambda w: setattr(w, "data", w + 1)])
def test_changing_a_weight_before_backward_is_an_error(change, plain):
    x, w = leaf(plain), leaf(plain)
    y = checkpoint(lambda x: (x + w).exp(), x).sum()
    with flow.no_grad():
        change(w)
    with pytest.raises(CheckpointError, match=r"float32.5. tensor that has been modified|something else"):
        y.backward()


def test_without_the_determinism_check_only_a_changed_weight_is_an_error():
    x, w, scales = leaf(), leaf(), iter([1, 2, 1])
    y = checkpoint(lambda x: (x * next(scales) + w).exp(), x, determinism_check="none").sum()
    y.backward(retain_graph=True)
    w.detach().add_(1)
    with pytest.raises(CheckpointError, match="has been modified"):
        y.backward()


def test_changing_an_input_before_backward_is_an_error():
    x = leaf() + 1
    y = checkpoint(lambda x: (x + 1).exp(), x).sum()
    x += 1
    with pytest.raises(RuntimeError, match=r"its input.* modified by an inplace"):
        y.backward()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, again: x.sqrt() if again else x.exp(),
        lambda x, again: (x * (3 if again else 2)).exp(),
        lambda x, again: (x * (-1 if again else -2)).exp(),
        lambda x, again: x[int(again)].exp(),
        lambda x, again: x + 1 if again else x.exp(),
        lambda x, again: nn.functional.dropout(x, training=again).exp(),
        lambda x, again: x * flow.tensor(np.full(5, again, np.float32)),
        lambda x, again: x * flow.from_numpy(np.full(5, again, np.float32)),
    ],
)
def test_another_branch_in_the_rerun_is_an_error_that_says_so(function, plain):
    runs = iter([False, True])
    y = checkpoint(lambda x: function(x.to("cpu"), next(runs)), leaf(plain)).sum()
    with pytest.raises(CheckpointError, match=r"computed something else when it was run again.* same branches"):
        y.backward()


def test_reading_an_outside_tensor_and_then_overwriting_it_is_an_error():
    state = flow.ones(5)
    y = checkpoint(lambda x: ((x + state).exp(), state.add_(1))[0], leaf()).sum()
    with pytest.raises(CheckpointError, match="before it overwrites"):
        y.backward()
    assert state.tolist() == [2] * 5


def test_caches_logging_and_writes_to_new_tensors_are_no_difference():
    def program(call):
        cache, x, state = {}, leaf(), flow.ones(5)

        def function(x):
            if not cache:
                cache["table"] = flow.arange(5.0).exp()
                cache["seen"] = x.detach().mean().item()
            return (x * cache["table"] * flow.tensor([1.0] * 5).add_(2) * state.mul_(0.5)).tanh()

        call(function, x).sum().backward()
        return [x.grad, state]

    assert_same_either_way(program)


def test_batch_norm_may_run_twice_before_one_backward():
    def program(call):
        block, (x, _) = nets.Block(), nets.batch("cpu")
        (call(block, x) * call(block, x + 1)).sum().backward()
        return [block.conv.weight.grad, *block.buffers()]

    assert_same_either_way(program)


def test_hooks_may_return_an_input_with_other_strides():
    def program(call):
        x = leaf("cpu", 3, 4)
        with flow.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous().clone(), lambda x: x):
            y = call(lambda x: x[1].exp(), x.t()[1:])
        y.sum().backward()
        return [x.grad]

    assert_same_either_way(program)


def test_context_fn_wraps_each_run_and_no_grad_keeps_nothing():
    seen = []

    @contextlib.contextmanager
    def named(name):
        seen.append(name)
        yield

    checkpoint(flow.exp, leaf(), context_fn=lambda: (named("first"), named("later"))).sum().backward()
    assert seen == ["first", "later"]
    with flow.no_grad():
        assert not checkpoint(flow.exp, leaf()).requires_grad


def test_bad_arguments():
    with pytest.raises(TypeError, match="callable"):
        checkpoint(leaf())
    with pytest.raises(ValueError, match="from 1 to 1, not 2"):
        checkpoint_sequential([flow.exp], 2, leaf())
    (endless := []).append(endless)
    with pytest.raises(ValueError, match="nested 64 deep"):
        checkpoint(len, endless)


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "load"])
def test_copies_made_inside_are_known_again(how):
    def through_a_file(layer):
        flow.save(layer.state_dict(), file := io.BytesIO())
        return functools.partial(nn.functional.linear, **flow.load(io.BytesIO(file.getvalue())))

    copier = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x)), "load": through_a_file}[how]
    layer, x = nn.Linear(3, 3), flow.randn(2, 3, requires_grad=True)

    def block(x):
        return (copier(layer)(x) * copy.deepcopy(x).detach()).tanh()

    assert flow.equal(*(flow.autograd.grad(y.sum(), x)[0] for y in (checkpoint(block, x), block(x))))
    y = checkpoint(block, x)
    layer.weight.detach().add_(1)
    with pytest.raises(CheckpointError):
        y.sum().backward()


def test_a_generators_context_is_entered_afresh_for_each_rerun():
    entered = []

    @contextlib.contextmanager
    def noting(name):
        entered.append(name)
        yield

    y = checkpoint(flow.exp, flow.ones(1, requires_grad=True), context_fn=lambda: (noting("first"), noting("again")))
    y.backward(retain_graph=True), y.backward()
    assert entered == ["first", "again", "again"]
