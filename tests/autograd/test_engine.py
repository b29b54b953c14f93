import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minitensor as flow
from minitensor.autograd import backward, grad
from minitensor.base import mode
from tests.support import assert_close, bits


def leaf(*values):
    return flow.tensor(values, dtype=flow.float64, requires_grad=True)


def lists(tensors):
    return [None if x is None else x.tolist() for x in tensors]


def test_gradients_add_up_over_paths_and_over_calls():
    x = leaf(1, 2)
    for count in (1, 2):
        (x * x + x * 3).sum().backward()
        assert x.grad.tolist() == [5 * count, 7 * count]
    assert not x.grad.requires_grad


def test_a_gradient_takes_the_shape_and_dtype_of_its_input():
    column, scalar = flow.ones(2, 1, requires_grad=True), flow.tensor(2.0, requires_grad=True)
    (column * leaf(1, 2, 3) * scalar).sum().backward()
    assert lists([column.grad, scalar.grad]) == [[[12], [12]], 12]
    assert column.grad.dtype is scalar.grad.dtype is flow.float32


def test_a_second_pass_needs_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match=r"second time: MulBackward.*retain_graph"):
        y.backward()
    assert x.grad.tolist() == [12]


def test_backward_frees_saved_tensors_while_the_result_lives(without_gc):
    x = flow.ones(10_000, requires_grad=True)
    start = flow.cpu.memory_allocated()
    loss = x.tanh().tanh().sum()
    loss.backward()
    x.grad = None
    assert flow.cpu.memory_allocated() == start + 512  # the loss itself


def test_create_graph_gives_higher_derivatives_and_leaks_nothing(without_gc):
    start, x = flow.cpu.memory_allocated(), leaf(2)
    y, derivatives = x * x * x * x, []
    for _ in range(4):
        (y,) = grad(y, x, create_graph=True)
        derivatives += y.tolist()
    assert (derivatives, x.grad) == ([32, 48, 48, 24], None)
    for _ in range(2):
        (x * x * x).backward(create_graph=True)
    assert lists([x.grad, *grad(x.grad, x)]) == [[24], [24]]
    del x, y
    assert flow.cpu.memory_allocated() == start


def test_inputs_limits_what_is_filled_and_what_is_run():
    a, b = leaf(2), leaf(3)
    inner, other = a * 5, b * b
    other.register_hook(lambda grad: pytest.fail("this branch leads to no input"))
    (inner * other).backward(inputs=[a, inner, a])
    assert lists([a.grad, inner.grad, b.grad]) == [[45], [9], None]


def test_grad_takes_results_repeats_and_the_output_itself_as_inputs():
    x = leaf(2)
    inner = x * 3
    y = inner * inner
    assert lists(grad(y, [x, inner, x, y])) == [[36], [12], [36], [1]]
    assert lists(grad(x, x)) == [[1]]


def test_unused_inputs():
    x, unused = leaf(1), leaf(1, 2)
    with pytest.raises(RuntimeError, match=r"input 1 was not used.*allow_unused"):
        grad(x * 2, [x, unused])
    assert lists(grad(x * 2, [x, unused], allow_unused=True)) == [[2], None]
    assert lists(grad(x * 2, [x, unused], materialize_grads=True)) == [[2], [0, 0]]


@pytest.mark.parametrize("order", [1, -1])
def test_roots_may_repeat_and_lie_behind_one_another(order):
    x, seen = leaf(2), []
    inner = x * x
    inner.register_hook(lambda grad: seen.append(grad.item()))
    backward([x, inner, inner, inner * 10][::order], [None, flow.tensor([3.0]), None, None][::order])
    assert (seen, x.grad.item()) == ([14], 1 + 14 * 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: (x * 2).backward(), RuntimeError, r"shape \[2\]; only a scalar"),
        (lambda x: x.backward(flow.ones(3)), RuntimeError, r"\[2\].*\[3\]"),
        (lambda x: x.sum().backward(1.0), TypeError, "backward: a gradient must be a tensor, not float"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "output 0 does not require grad"),
        (lambda x: backward([x.sum(), x.sum()], [None]), RuntimeError, "2 outputs but 1 gradients"),
        (lambda x: x.sum().backward(inputs=[]), ValueError, "at least one input"),
        (lambda x: grad(x.sum(), [x, flow.ones(1)]), RuntimeError, "input 1 does not require grad"),
        (lambda x: grad(x.sum(), None), TypeError, "grad: input 0 must be a tensor"),
    ],
)
def test_bad_calls_are_refused_before_any_gradient_is_written(call, error, message):
    x = leaf(1, 2)
    with pytest.raises(error, match=message):
        call(x)
    assert x.grad is None


def test_a_hook_may_run_a_backward_of_its_own():
    x, other = leaf(2), leaf(5)
    inner, side = x * 3, other * other * x
    inner.register_hook(lambda grad: side.backward(grad))
    (inner * 2).backward()
    assert lists([x.grad, other.grad]) == [[6 + 50], [40]]


def test_an_exception_leaves_the_mode_the_memory_and_a_retained_graph_intact(without_gc):
    x = leaf(2)
    inner = x * x
    y = inner * inner
    start = flow.cpu.memory_allocated()
    with inner.register_hook(lambda grad: 1 / 0), pytest.raises(ZeroDivisionError):
        y.backward(retain_graph=True)
    assert (flow.is_grad_enabled(), x.grad, flow.cpu.memory_allocated()) == (True, None, start)
    y.backward()
    assert x.grad.item() == 32


# Ways in which one gradient reaches two leaves, and what each gets from a seed of [1, 2].
SHARING = {
    "sum": (lambda a, b: a + b, [1, 2], [1, 2]),
    "repeats": (lambda a, b: a + b + a + a, [3, 6], [1, 2]),
    "fresh": (lambda a, b: (a + b) * 2, [2, 4], [2, 4]),
    "fresh repeats": (lambda a, b: (a * 3 + (a + b)) * 2, [8, 16], [2, 4]),
    "views": (lambda a, b: (a.view(2) + b.clone() + a.view(1, 2)[0]) * 2, [4, 8], [2, 4]),
    "expanded": (lambda a, b: (a.sum() + a.sum() + b) * 2, [12, 12], [2, 4]),
    "slices": (lambda a, b: (flow.cat([a, b]) * 2).view(2, 2).sum(0) + a, [3, 6], [2, 4]),
    "in place": (lambda a, b: a.clone().add_(b).add_(a) * 2, [4, 8], [2, 4]),
}


@pytest.mark.parametrize("name", SHARING)
def test_grads_share_memory_with_nothing_and_the_seed_is_untouched(name):
    function, *expected = SHARING[name]
    a, b, seed = leaf(0, 0), leaf(0, 0), leaf(1, 2).detach()
    assert lists(grad(function(a, b), [a, b], seed)) == expected
    for count in (1, 2):
        function(a, b).backward(seed)
        assert lists([a.grad / count, b.grad / count]) == expected
    assert (seed.tolist(), seed._version) == ([1, 2], 0)
    assert len({x.untyped_storage() for x in (a.grad, b.grad, seed)}) == 3
    assert a.grad.stride() == b.grad.stride() == (1,)


@pytest.mark.parametrize("way", ["hook", "retain_grad", "grad"])
def test_a_gradient_that_was_handed_out_is_never_added_to(way):
    x, kept = leaf(1, 1), []
    early, inner = x * 5, x + 0  # the gradient of `inner` passes on to x unchanged, and then that of `early` arrives
    loss = (inner * 2 + early).sum()
    if way == "grad":
        kept += grad(loss, [inner, x], retain_graph=True)[:1]
    elif way == "hook":
        inner.register_hook(kept.append)
    else:
        inner.retain_grad()
    loss.backward()
    assert x.grad.tolist() == [7, 7]
    x.grad.zero_()
    assert (kept[0] if kept else inner.grad).tolist() == [2, 2]


def test_a_leaf_does_not_take_what_its_hook_has_seen_or_returned():
    x, y, kept, replacement = leaf(1), leaf(1), [], leaf(7).detach()
    x.register_hook(kept.append)
    y.register_hook(lambda grad: replacement)
    for _ in range(2):
        (x * 2 + y * 2).backward()
    assert lists([*kept, x.grad, replacement, y.grad]) == [[2], [2], [4], [7], [14]]


def test_a_retained_grad_is_not_the_gradient_that_travels_on():
    x, kept = leaf(1), []
    x.register_hook(kept.append)
    inner = x + 0
    inner.retain_grad()
    for _ in range(2):
        (inner * 2).backward()
    assert lists([*kept, inner.grad]) == [[2], [2], [4]]


def test_a_grad_may_serve_as_the_seed():
    a, b = leaf(0), leaf(0)
    a.grad = leaf(3).detach()
    (b * 2 + a).backward(a.grad)
    assert lists([a.grad, b.grad]) == [[6], [6]]


def test_an_existing_grad_is_added_to_in_place():
    x = leaf(1)
    x.grad = buffer = flow.zeros_like(x)
    (x * 2).backward()
    assert x.grad is buffer
    assert buffer.item() == 2


def test_a_grad_is_row_major_and_holds_only_its_own_bytes():
    a, b = flow.ones(2, 3, requires_grad=True), flow.ones(2, requires_grad=True)
    ((a.T * 2).contiguous() * 2).sum().backward()
    (flow.cat([b, flow.ones(1000)]) * 2).sum().backward()
    assert (a.grad.stride(), b.grad.untyped_storage().nbytes()) == ((3, 1), 8)


def test_threads_run_forward_and_backward_at_once_on_a_shared_weight():
    weight, rounds = flow.ones(64, 64, dtype=flow.float64, requires_grad=True), 25
    shared = weight * 2

    def work(scale):
        x = flow.full((64, 64), scale, dtype=flow.float64, requires_grad=True)
        for _ in range(rounds):
            (x * shared + x.T).sum().backward()
        return x.grad

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            grads = list(pool.map(work, [1, 2, 3, 4]))
    finally:
        sys.setswitchinterval(interval)
    assert_close(flow.stack(grads), np.full((4, 64, 64), 3 * rounds), rtol=0, atol=0)
    assert_close(weight.grad, np.full((64, 64), 2 * 10 * rounds), rtol=0, atol=0)


def elements_written(function):
    counts = []

    def count(op, inputs, attrs, result):
        if op.name in ("index_put_", "scatter_") and result.dtype is flow.float32:  # only its places are touched
            result = inputs[2] if isinstance(inputs[2], flow.Tensor) else inputs[1]
        counts.append(result.numel() if op.kernel and isinstance(result, flow.Tensor) else 1)

    with mode.using(observer=count):
        function()
    return sum(counts)


def fill_rows(x):
    out = flow.zeros_like(x)
    for place, row in enumerate(x):
        out[place] += row
    return [out]


def peel(x, take, is_taken_first=True):
    rows = []
    while len(x):
        row, x = (take(x), x[1:]) if is_taken_first else (x[1:], take(x))[::-1]
        rows.append(row)
    return rows


def each_place(take):
    return lambda x: [take(x, flow.tensor([place])) for place in range(len(x))]


ROWS = {
    "listed": lambda x: [x[[place]] for place in range(len(x))],
    "listed in pairs": lambda x: [x[[place + 1, place]] for place in range(0, len(x), 2)],
    "listed through a view": each_place(lambda x, place: x.t()[:, place]),
    "index_select": each_place(lambda x, place: x.index_select(0, place)),
    "gather": each_place(lambda x, place: x.gather(0, place.expand(1, 4))),
    "embedding": each_place(lambda x, place: flow.nn.functional.embedding(place, x)),
    "peeled": lambda x: peel(x, lambda rest: rest[0]),
    "peeled, the rest first": lambda x: peel(x, lambda rest: rest[:1], is_taken_first=False),
    "peeled by a list": lambda x: peel(x, lambda rest: rest[[0]]),
    "peeled through a view": lambda x: peel(x, lambda rest: rest.view(-1)[:4]),
    "peeled from columns": lambda x: peel(x.t(), lambda rest: rest[0]),
    "unbind": flow.unbind,
    "split": lambda x: x.split(1),
    "through views": lambda x: [x.view(len(x), 2, 2).transpose(0, 1)[:, place] for place in range(len(x))],
    "written": fill_rows,
}


@pytest.mark.parametrize("name", ROWS)
def test_backward_through_many_rows_costs_no_more_than_the_rows(name):
    def work(count):
        x = flow.arange(count * 4.0).view(count, 4).requires_grad_()
        written = elements_written(flow.stack([(row * row).sum() for row in ROWS[name](x)]).sum().backward)
        assert x.grad.tolist() == (2 * x).tolist()
        return written

    assert work(128) < 5 * work(32)


@pytest.mark.parametrize("name", ROWS)
def test_many_rows_have_second_derivatives_and_leave_a_given_gradient_alone(name):
    x, seed = flow.arange(128.0).view(32, 4).requires_grad_(), flow.ones(32, 4)
    y = x * 1
    cubes = flow.stack([(row**3).sum() for row in ROWS[name](y)]).sum()
    (slope,) = grad([y, cubes], x, [seed, None], create_graph=True)
    assert lists([slope, *grad(slope.sum(), x), seed]) == lists([3 * x * x + 1, 6 * x, flow.ones(32, 4)])


LOOKUPS = {
    "list": lambda x, index: x[index],
    "two lists": lambda x, index: x[index, index % 3],
    "index_select": lambda x, index: x.index_select(0, index),
    "gather": lambda x, index: x.gather(0, index[:, None].expand(-1, 2)),
    "embedding": lambda x, index: flow.nn.functional.embedding(index, x, padding_idx=1),
    "by frequency": lambda x, index: flow.nn.functional.embedding(index, x, scale_grad_by_freq=True),
}


@pytest.mark.parametrize("dtype", [flow.float32, flow.float16])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_loop_of_lookups_with_repeats_has_the_bits_of_separate_gradients(name, dtype, plain):
    x = flow.randn(100, 3).to(plain, dtype).requires_grad_()
    parts = [LOOKUPS[name](x, flow.randint(3, (count,)).to(plain)) for count in (5, 1, 5, 5, 1, 5)]
    seeds = [flow.randn(part.shape).to(plain, dtype) for part in parts]
    apart = [grad(part, x, seed, retain_graph=True)[0].float() for part, seed in zip(parts, seeds, strict=True)]
    assert lists(grad(parts, x, seeds)) == lists([sum(reversed(apart)).to(dtype)])
    with pytest.raises(RuntimeError, match="a second time"):
        grad(parts[1], x, seeds[1])


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_loop_of_lookups_clears_negative_zeros_as_separate_gradients_do(name, plain):
    x = flow.ones(100, 3, device=plain, requires_grad=True)
    parts = [*(LOOKUPS[name](x, flow.tensor([place], device=plain)) for place in range(6)), x * 1]
    seeds = [flow.full_like(part, -0.0) for part in parts]
    assert bits(grad(parts, x, seeds)) == bits([flow.zeros_like(x)])


def test_lookups_in_a_view_that_they_share_add_up_there_first():
    x = flow.ones(64, requires_grad=True)
    view = x.view(32, 2)
    parts = [*(view[[0]] for _ in range(8)), *(x[[0]] for _ in range(4))]
    seeds = [flow.full_like(part, seed) for part, seed in zip(parts, [1.0] * 8 + [2.0**22] * 4, strict=True)]
    assert grad(parts, x, seeds)[0][0].item() == 2**24 + 8  # one by one, each 1 would be rounded away


def test_lookups_with_repeats_have_second_derivatives():
    x = flow.arange(64.0).requires_grad_()
    (slope,) = grad(sum((x[[2, 3, 2]] ** 3).sum() for _ in range(5)), x, create_graph=True)
    assert lists([slope[:5], grad(slope.sum(), x)[0][:5]]) == [[0, 0, 120, 135, 0], [0, 0, 120, 90, 0]]


def test_each_watched_slice_of_a_long_run_sees_all_that_lies_within_it():
    x, seen = flow.ones(3, 80, requires_grad=True), []
    rests = [x.t()]
    for _ in range(20):
        rests.append(rests[-1][2:])
    rests[6].retain_grad(), rests[12].register_hook(lambda g: seen.append(g.sum().item()))
    loss = sum(rest[:3, 1].sum() + rest[::2].sum() for rest in rests)

    def within(first):
        return sum(3 + rest[::2].numel() for rest in rests[first:])

    assert grad(loss, [rests[9], rests[15]], retain_graph=True)[0].sum() == within(9)
    loss.backward()
    assert (rests[6].grad.sum(), seen, x.grad.sum()) == (within(6), [within(12)] * 2, within(0))
    assert x.grad[:, :5].tolist() == [[1, 0, 2, 0, 3], [2, 1, 4, 1, 5], [1, 0, 2, 0, 3]]


def test_a_view_that_is_watched_sees_the_gradients_of_its_rows():
    x = flow.ones(64, requires_grad=True)
    (view := x.view(32, 2)).retain_grad()
    (sum(row.sum() for row in view) + x.sum()).backward()
    assert (view.grad.sum(), x.grad.sum()) == (64, 128)


def test_grad_does_not_walk_the_history_behind_its_inputs():
    first = leaf(3.0) * 1
    x = first * 1
    first.grad_fn.edges = None  # which no walk could pass
    assert lists(grad([x * x, first], x)) == [[6]]


def test_a_hook_after_accumulation_may_update_the_leaf():
    x = flow.autograd.Variable(flow.ones(2), requires_grad=True)

    def update(leaf):
        leaf.sub_(leaf.grad)
        leaf.grad = None

    with x.register_post_accumulate_grad_hook(update):
        flow.autograd.grad((x * 5).sum(), x)
        (x * 2 + x).sum().backward()
    assert (x.tolist(), x.grad) == ([-2, -2], None)
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]
    assert isinstance(x, flow.autograd.Variable)
    with pytest.raises(RuntimeError, match="must be a leaf"):
        (x * 2).register_post_accumulate_grad_hook(update)
