"""Complex tensors against NumPy's arrays. The op table runs their kernels on CUDA, under a budget and in a Graph."""

import copy
import io
import operator
import pickle

import numpy as np
import pytest

import minitensor as flow
from minitensor.base import notices
from tests.support import assert_close, assert_same, bits, budgeted, to_array

slow = pytest.mark.slow
Z, W = (real + 1j * imag for real, imag in np.random.default_rng(0).uniform(-2, 2, (2, 2, 3, 3)))
MASK, INDEX = Z.real > 0, np.array([2, 0, 2])


def leaves():
    return [flow.tensor(x, requires_grad=True) for x in (Z, W)]


def lifted(library, array):
    return flow.tensor(array) if library is flow else array


# Each is written so that it runs with either library.
QUICK = {
    "add": lambda f, z, w: z + w[0] - 1j + z.real,
    "mul": lambda f, z, w: 2 * z * w * (1 - 2j),
    "div": lambda f, z, w: z / w / 2,
    "matmul": lambda f, z, w: z @ w.conj().T,
    "sum": lambda f, z, w: z.sum(0) + w.mean(),
    "index": lambda f, z, w: z[lifted(f, INDEX), 1:],
    "stack": lambda f, z, w: f.stack([z, w.real], -1),
    "where": lambda f, z, w: f.where(lifted(f, MASK), z, 1j),
}
OTHERS = {
    **{
        name: lambda f, z, w, name=name: getattr(f, name)(z) for name in ("angle", "reciprocal", "tril", "exp2", "log2")
    },
    "pow": lambda f, z, w: z**w + 2**z + z**-2 + z**0.3,
    "sinc": lambda f, z, w: f.sinc(z * lifted(f, MASK)),
    "cross": lambda f, z, w: f.cross(z[:, :3], w[:1, :3], **{"dim" if f is flow else "axis": 1}),
    "vectors": lambda f, z, w: z[0] @ w + z @ w[1] + f.vdot(z[0], w[0]),
    "einsum": lambda f, z, w: f.einsum("ij,kj->ik", z, w),
    "prod": lambda f, z, w: z.prod(0) + w.prod(),
    "scans": lambda f, z, w: z.cumsum(1) + w.cumprod(0),
    "norm": lambda f, z, w: f.linalg.norm(z),
    "flip": lambda f, z, w: f.flip(z, (0,)) + f.roll(w, 1),
}
CASES = [*QUICK, *(pytest.param(name, marks=slow) for name in OTHERS)]
FUNCTIONS = "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh".split()  # noqa: SIM905


@pytest.mark.parametrize("name", CASES)
def test_values(name):
    call = (QUICK | OTHERS)[name]
    assert_close(call(flow, *leaves()), call(np, Z, W), 1e-13, 1e-13)


@slow
@pytest.mark.parametrize("name", CASES)
def test_first_and_second_gradients(name):
    def call(z, w):
        return (QUICK | OTHERS)[name](flow, z, w)

    assert flow.autograd.gradcheck(call, leaves())
    assert flow.autograd.gradgradcheck(call, leaves())


@slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_their_digits_and_their_branch_cuts(name):
    on_axes = [complex(x, zero) for x in (-3, -0.5, 0.5, 3) for zero in (0.0, -0.0)]
    points = np.array([*Z.flat, *(1e-9 * Z[0]), *(30 * Z[0]), *on_axes, *(complex(z.imag, z.real) for z in on_axes)])
    # NumPy's own log1p loses its digits near zero.
    expected = 2 * np.arctanh(points / (2 + points)) if name == "log1p" else getattr(np, name)(points)
    chosen = abs(points) < 1 if name == "log1p" else slice(None)
    assert_close(to_array(getattr(flow, name)(flow.tensor(points)))[chosen], expected[chosen], 1e-13, 0)
    assert flow.autograd.gradcheck(getattr(flow, name), flow.tensor(Z[0], requires_grad=True))


def test_no_square_overflows():
    z = flow.tensor([3e30 + 4e30j, 3e-30 + 4e-30j])
    assert_close(z.abs(), [5e30, 5e-30], atol=0)
    assert_close(z / z, [1, 1])


@slow
def test_zero_has_powers_and_a_flat_magnitude():
    assert (flow.zeros(3, dtype=flow.complex64) ** flow.tensor([0, 1, 2.5 + 1j])).tolist() == [1, 0, 0]
    z = flow.zeros(1, dtype=flow.complex64, requires_grad=True)
    (z.abs() + z.angle() + z.sgn().real).backward()
    assert z.grad.tolist() == [0]


def test_a_gradient_points_uphill_and_reaches_real_inputs():
    z, scale = flow.tensor(3 + 4j, requires_grad=True), flow.tensor(2.0, requires_grad=True)
    for _ in range(2):
        (z * scale).abs().backward()
    assert_close(z.grad, 2.4 + 3.2j)
    assert_close(scale.grad, 10)
    with pytest.raises(RuntimeError, match=r"complex.*real scalar"):
        (z * z).backward()


def test_views_share_memory_and_results_are_no_views():
    pairs = flow.zeros(2, 2)
    z = flow.view_as_complex(pairs)
    z.imag = 5
    z.real[1] = 7
    z[0] *= 1j
    assert pairs.tolist() == [[-5, 0], [7, 5]]
    assert (flow.view_as_real(z)._base is pairs, (z + z)._base) == (True, None)


def test_writes_in_place_have_gradients():
    def written(z, w):
        with flow.no_grad():
            total = flow.ones(3, dtype=z.dtype) * 1j
        total += z
        total.imag[1:] = w.real[:2]
        total[0] = w[2]
        for _ in range(5):  # a long chain of views, through both dtypes
            total = flow.view_as_complex(flow.view_as_real(total))
        flow.view_as_real(total)[1:].mul_(3)
        return total.mul_(w)

    assert flow.autograd.gradcheck(written, [flow.tensor(x[0], requires_grad=True) for x in (Z, W)])


def test_a_copy_that_numpy_asked_for_does_not_cut_later_gradients():
    z = flow.tensor([1j], dtype=flow.complex32, requires_grad=True)
    assert z.tolist() == [1j]
    assert z.cfloat().requires_grad


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (flow.float32, 1j, flow.complex64),
        (flow.float64, 1j, flow.complex128),
        (flow.int64, 1j, flow.complex64),
        (flow.complex64, flow.float64, flow.complex128),
    ],
)
def test_promotion(left, right, expected):
    x, y = flow.ones(1, dtype=left), flow.ones(1, dtype=right) if isinstance(right, flow.dtype) else right
    assert (x + y).dtype is flow.result_type(x, y) is expected


def test_factories_and_casts(monkeypatch):
    assert flow.full((2,), 1 + 2j).tolist() == [1 + 2j] * 2
    assert flow.eye(2, dtype=complex).tolist() == [[1, 0], [0, 1]]
    assert flow.linspace(0, 2 + 4j, 3).tolist() == [0, 1 + 2j, 2 + 4j]
    assert_close(flow.polar(flow.tensor(2.0), flow.tensor([0, np.pi / 2])), [2, 2j])
    assert flow.tensor([0, 1j]).bool().tolist() == [False, True]
    assert complex(flow.tensor(1j)) == 1j
    assert flow.randn(10_000, dtype=flow.complex64).var().item() == pytest.approx(1, abs=0.05)
    monkeypatch.setattr(notices, "given", set())
    with pytest.warns(UserWarning, match="discards the imaginary part"):
        assert flow.tensor([1 + 2j]).float().tolist() == [1]


@slow
def test_comparisons_look_at_both_parts():
    z = np.array([1 + 1j, 1, complex(1, np.inf), complex(1, np.nan)])
    for name in ("isnan", "isinf", "isfinite", "isreal"):
        assert_same(getattr(flow, name)(flow.tensor(z)), getattr(np, name)(z))
    for compare in (operator.eq, operator.ne):
        assert_same(compare(flow.tensor(z), 1), compare(z, 1))
    assert flow.isclose(flow.tensor(z), flow.tensor(1 + 1.000001j)).tolist() == [True, False, False, False]


def test_numpy_and_dlpack_share_memory():
    array = Z.copy()
    for z in (flow.from_numpy(array.T), flow.from_dlpack(array.T)):
        z[0, 1] = len(array) * 1j
        assert np.shares_memory(z.numpy(), array) and np.shares_memory(np.from_dlpack(z), array)
    assert array[1, 0] == 3j


def through_a_file(value):
    flow.save(value, stream := io.BytesIO())
    stream.seek(0)
    return flow.load(stream)


@pytest.mark.parametrize("carry", [through_a_file, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("dtype", [flow.complex32, flow.complex64, flow.complex128], ids=str)
def test_copies_keep_values_and_sharing(carry, dtype):
    z = flow.tensor(Z, dtype=dtype)
    given = [z, z.imag, z.clone().T, z[0].clone().requires_grad_()]
    found = carry(given)
    assert [(x.dtype, x.tolist(), x.requires_grad) for x in found] == [
        (x.dtype, x.tolist(), x.requires_grad) for x in given
    ]
    found[1].zero_()
    assert not found[0].imag.any()


def rotary(x, turns):
    """As Llama's rotary embedding, and then FNet's mixing."""
    turned = flow.view_as_complex(x.view(-1, 2, 2)) * turns
    return turned, flow.fft.fft(turned).real


@pytest.mark.parametrize("plain", ["cpu", pytest.param("cuda", marks=slow)], indirect=True)
def test_complex_tensors_go_into_a_graph_and_come_out(plain):
    x, turns = flow.randn(3, 4, device=plain), flow.randn(2, 3, dtype=flow.complex64, device=plain).T
    graph = flow.nn.Graph.trace(rotary)
    for _ in range(2):
        assert bits(graph(x, turns)) == bits(rotary(x, turns))
    assert flow.empty_like(turns).copy_(turns.clone().requires_grad_()).requires_grad


@slow
def test_a_budget_changes_no_bit(no_budget):
    def gradient():
        flow.manual_seed(0)
        z = start = flow.randn(64, 1024, dtype=flow.complex64, requires_grad=True)
        for _ in range(24):
            z = flow.fft.fft(z * z.sgn(), norm="ortho")
        z.abs().sum().backward()
        return bits([start.grad])

    expected = gradient()
    with budgeted("12MB"):
        assert gradient() == expected


@pytest.mark.parametrize("kind", [flow.optim.SGD, pytest.param(flow.optim.AdamW, marks=slow)])
def test_an_optimizer_updates_the_parts_as_real_numbers(kind):
    z = flow.nn.Parameter(flow.tensor(Z))
    pairs = flow.nn.Parameter(flow.view_as_real(flow.tensor(Z)))
    optimizer = kind([z, pairs], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (flow.view_as_real(z).square().sum() + pairs.square().sum()).backward()
        optimizer.step()
    assert_same(flow.view_as_real(z), pairs)
    assert not flow.equal(z, flow.tensor(Z))


def test_vmap_and_functions_of_the_users():
    class Twice(flow.autograd.Function):
        forward = backward = staticmethod(lambda context, z: 2 * z)

    z, w = leaves()
    assert flow.autograd.gradcheck(Twice.apply, z)
    mapped = flow.vmap(lambda row: flow.fft.fft(row * w[0]))
    assert_close(mapped(z), np.fft.fft(Z * W[0]))
    assert flow.autograd.gradcheck(mapped, z)


def test_l1_loss_measures_the_distance_in_the_plane():
    z, w = leaves()
    assert_close(flow.nn.functional.l1_loss(z, w), np.abs(Z - W).mean())
    assert_close(flow.nn.functional.l1_loss(z.real, w, reduction="none"), np.abs(Z.real - W))
    assert flow.autograd.gradcheck(flow.nn.functional.l1_loss, (z, w))


@pytest.mark.parametrize(
    "call", [flow.histc, flow.sort, flow.argsort, lambda z: flow.isin(z, z), lambda z: flow.isin(z, 1)]
)
def test_what_needs_an_order_refuses_even_one_number(call):
    with pytest.raises(RuntimeError, match="complex"):
        call(flow.tensor(1j))
