"""`vmap` against a loop. `tests/ops/test_table_under_vmap.py` does the same for every op."""

import itertools

import pytest

import minitensor as flow
from minitensor import nn, vmap
from minitensor.func import rules
from minitensor.utils.checkpoint import checkpoint
from tests.support import assert_close, assert_same, bits, budgeted, calls_of


@pytest.fixture
def no_loops(monkeypatch):
    monkeypatch.setattr(rules, "one_by_one", lambda level, call, inputs: pytest.fail(f"{call.op.name} ran in a loop"))


def looped(function, *batches):
    return flow.stack([function(*row) for row in zip(*batches, strict=True)])


def masking(padding, groups):
    """In the way of transformers' masks: a function of four indices, which looks into tensors that it captures."""

    def allows(batch, head, query, key):
        near = query.new_ones((), dtype=flow.bool) & (key <= query) & (abs(query - key) // 2 < 2)
        group = flow.where(key < groups.shape[1], groups[batch, key.clamp(max=groups.shape[1] - 1)], -1)
        return (near | (group == groups[batch, query])).to(padding.device) & padding[batch, key]

    return allows


def mask_of(padding, groups):
    function = masking(padding, groups)
    for place in reversed(range(4)):
        function = vmap(function, tuple(0 if at == place else None for at in range(4)))
    return function(*(flow.arange(size, device=padding.device) for size in (2, 1, 4, 6)))


def mask_inputs(device="cpu"):
    return (flow.rand(2, 6) < 0.8).to(device), flow.randint(3, (2, 5)).to(device)


def test_a_mask_is_made_by_four_nested_maps_with_no_loop(plain, no_loops):
    padding, groups = mask_inputs()
    indices = itertools.product(*(flow.arange(size) for size in (2, 1, 4, 6)))
    expected = flow.stack([masking(padding, groups)(*each) for each in indices]).view(2, 1, 4, 6)
    assert_same(mask_of(padding.to(plain), groups.to(plain)).cpu(), expected)


def test_a_mask_on_meta_under_a_budget_and_in_a_graph(no_budget):
    inputs = mask_inputs()
    expected = mask_of(*inputs)
    assert mask_of(*mask_inputs("meta")).shape == expected.shape
    assert_same(mask_of(*(x.to("cpu+remat") for x in inputs)).to("cpu"), expected)
    graph = nn.Graph.trace(mask_of)
    graph(*mask_inputs())
    assert_same(graph(*inputs), expected)


def test_the_work_does_not_grow_with_the_batch():
    layers = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Softmax(-1))
    few, many = flow.ones(2, 3), flow.ones(50, 3)
    assert calls_of(lambda: vmap(layers)(few)) == calls_of(lambda: vmap(layers)(many))


def test_dimensions_follow_the_nesting_of_the_values():
    a, b, c = flow.randn(2, 3), flow.randn(3, 2), flow.randn(2)

    def function(pair, shared, scale):
        return {"sum": pair["a"] + pair["b"] * scale, "rest": (shared, "text", shared * 2)}

    result = vmap(function, ({"a": 1, "b": 0}, None), {"sum": -1, "rest": (None, None, 0)})(
        {"a": a, "b": b}, c, scale=2
    )
    assert_same(result["sum"], a + b.T * 2)
    assert result["rest"][0] is c
    assert result["rest"][1] == "text"
    assert_same(result["rest"][2], (c * 2).expand(3, 2))


@pytest.mark.parametrize("size", [0, 5])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_chunks_and_empty_batches(size, chunk_size):
    x = flow.randn(size, 3)
    assert_same(
        vmap(lambda row: flow.searchsorted(row.sort().values, row), 0, 1, chunk_size=chunk_size)(x).T,
        x.argsort().argsort(),
    )


def test_a_sample_of_no_dimensions_is_promoted_as_one():
    x, scale = flow.ones(2, 3), flow.ones(2, dtype=flow.float64)
    assert vmap(flow.mul)(x, scale).dtype is flow.float32
    assert vmap(lambda x, scale: flow.where(x > 0, x, scale))(x, scale).dtype is flow.float32
    assert vmap(lambda x: x * scale[0])(x[:, 0]).dtype is flow.float64
    assert vmap(flow.eq)(flow.full((2, 3), 0.1), flow.full((2,), 0.1, dtype=flow.float64)).all()


def in_pieces(x, w):
    y = x.new_zeros(5)
    y[1:4] = x * w
    y[0] += x.detach()[2] * x.unfold(0, 2, 1).sum()
    return y.mul_(2).expand(2, 5).sin()


def test_gradients_pass_through_views_and_writes_and_stop_at_detach(no_loops):
    x, w = flow.randn(4, 2, 3, requires_grad=True), flow.randn(3, requires_grad=True)
    mapped = vmap(vmap(lambda x: in_pieces(x, w), 1))(x.transpose(1, 2))
    expected = looped(lambda rows: looped(lambda x: in_pieces(x, w), rows), x)
    seed = flow.randn_like(expected)
    for ours, theirs in zip(*(flow.autograd.grad(y, (x, w), seed) for y in (mapped, expected)), strict=True):
        assert_close(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_complex_samples_have_gradients():
    def function(z):
        y = z.new_zeros(4)
        y[1:] = z * z.real
        return y

    z = flow.randn(2, 3, dtype=flow.complex64, requires_grad=True)
    mapped, expected = vmap(function)(z), looped(function, z)
    assert_close(mapped, expected)
    assert_close(*(flow.autograd.grad((y * (1 + 2j)).real.sum(), z)[0] for y in (mapped, expected)))


def test_a_write_to_a_sample_reaches_the_input():
    x = flow.zeros(2, 3)
    vmap(lambda column, at: column.index_fill_(0, at, 1), (1, 0))(x, flow.tensor([[0], [1], [0]]))
    assert x.tolist() == [[1, 0, 1], [0, 1, 0]]


class Exp(flow.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        y = (x * w).exp().view(-1)
        ctx.save_for_backward(x, w, y)
        return y

    @staticmethod
    def backward(ctx, g):
        x, w, y = ctx.saved_tensors
        return g * y * w, g * y * x


@pytest.mark.parametrize("function", [Exp.apply, lambda x, w: checkpoint(lambda x: (x * w).exp(), x)])
def test_functions_and_checkpoints_have_two_derivatives(function):
    x, w = (flow.rand(shape, dtype=flow.float64, requires_grad=True) for shape in ([2, 2, 3], [3]))
    mapped = vmap(vmap(function, (0, None)), (0, None))
    assert flow.autograd.gradcheck(mapped, (x, w))
    assert flow.autograd.gradgradcheck(mapped, (x, w))


def test_a_budget_changes_no_bit(no_budget):
    def step():
        flow.manual_seed(1)
        layers = nn.Sequential(*[layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.Tanh())])
        vmap(layers)(flow.randn(1024, 16)).sum().backward()
        return bits(x.grad for x in layers.parameters())

    expected = step()
    with budgeted("400KB"):
        assert step() == expected
        assert flow.remat.stats("cpu").evictions


def test_autocast_casts_as_it_would_for_a_sample():
    layer, x = nn.Linear(3, 2), flow.randn(4, 3)
    with flow.autocast("cpu"):
        assert bits([vmap(layer)(x)]) == bits([layer(x)])


@pytest.mark.parametrize("draw", [lambda x: flow.rand(32), lambda x: nn.functional.dropout(x, 0.5)])
def test_draws_are_the_same_or_differ_as_asked(draw):
    x = flow.ones(2, 3, 32)

    def distinct(outer, inner, call=lambda function: function(x)):
        rows = call(vmap(vmap(draw, randomness=inner), randomness=outer)).reshape(6, 32)
        return len(set(map(tuple, rows.tolist())))

    assert [distinct(*each) for each in itertools.product(["same", "different"], repeat=2)] == [1, 3, 2, 6]
    assert distinct("different", "different", lambda function: nn.Graph.trace(lambda x: function(x))(x)) == 6
    with pytest.raises(RuntimeError, match="draws random numbers"):
        distinct("error", "same")


@pytest.mark.parametrize(
    ("function", "error", "pattern"),
    [
        (lambda x: x * x.sum().item(), RuntimeError, "Python cannot read them"),
        (lambda x: x.bfloat16().tolist(), RuntimeError, "Python cannot read them"),
        (lambda x: x if x[0] > 0 else -x, RuntimeError, "Python cannot read them"),
        (lambda x: x[x > 0], RuntimeError, "Python cannot read them"),
        (lambda x: flow.zeros(3).add_(x), RuntimeError, "add_ would write each sample's result to one tensor"),
        (lambda x: x.sum().backward(), RuntimeError, r"backward\(\) cannot be called"),
        (nn.Graph.trace(flow.exp), RuntimeError, "a Graph cannot be called"),
        (lambda x: x @ flow.ones(2), RuntimeError, r"shapes \[3\] and \[2\] cannot be multiplied"),
        (lambda x: x[x[0].long() + 2], IndexError, "index 3 is out of bounds for dimension 0 with size 3"),
        (lambda x: 1.0, ValueError, "must return tensors"),
    ],
)
def test_what_a_batch_cannot_do_is_refused(function, error, pattern):
    with pytest.raises(error, match=pattern):
        vmap(function)(flow.ones(2, 3, requires_grad=True))


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"in_dims": (0, 1)}, r"sizes are \[2, 3\]"),
        ({"in_dims": None}, r"sizes are \[\]"),
        ({"in_dims": (0,)}, "in_dims must be"),
        ({"in_dims": 2}, "no dimension 2"),
        ({"out_dims": None}, "out_dim cannot be None"),
        ({"chunk_size": 0}, "chunk_size must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        vmap(flow.add, **arguments)(flow.ones(2, 3), flow.ones(2, 3))


def test_a_sample_prints_without_its_values():
    texts = []
    vmap(lambda x: texts.append(repr(x)) or x)(flow.ones(2, 3))
    assert texts == ["tensor(<batched float32[3]>)"]
