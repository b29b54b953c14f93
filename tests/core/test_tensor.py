import weakref

import numpy as np
import pytest

import minitensor as flow
from tests.support import assert_same


def numbered(*shape):
    array = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    return flow.tensor(array), array


def test_a_tensor_describes_itself():
    x = flow.zeros(2, 3, dtype=flow.int16)[:, 1:]
    assert (x.shape, x.size(), x.size(-1), x.dim(), x.numel(), len(x)) == ((2, 2), (2, 2), 2, 2, 4, 2)
    assert (x.stride(), x.stride(0), x.storage_offset(), x.is_contiguous()) == ((3, 1), 3, 1, False)
    assert (x.dtype, x.device, x.element_size(), x.nbytes) == (flow.int16, flow.device("cpu"), 2, 8)
    with pytest.raises(IndexError, match="size: dimension 2"):
        x.size(2)


def test_the_constructor_takes_a_shape_or_data():
    assert [flow.Tensor(*args).shape for args in [(), (2, 3), ([2, 3],), (flow.Size([4]),)]] == [
        (0,),
        (2, 3),
        (2,),
        (4,),
    ]
    assert flow.Tensor([2, 3]).dtype is flow.float32


def test_tensors_hash_by_identity_and_take_attributes_and_weak_references():
    x, y = flow.ones(2), flow.ones(2)
    x.note = "kept"
    assert ({x: 1, y: 2}[y], x.note, weakref.ref(x)() is x) == (2, "kept", True)


VIEWS = {
    "view": (lambda x: x.view(6, 4), lambda a: a.reshape(6, 4)),
    "reshape": (lambda x: x.reshape(-1), lambda a: a.reshape(-1)),
    "permute": (lambda x: x.permute(2, 0, 1), lambda a: a.transpose(2, 0, 1)),
    "T": (lambda x: x[0].T, lambda a: a[0].T),
    "mT": (lambda x: x.mT, lambda a: a.swapaxes(1, 2)),
    "narrow": (lambda x: x.narrow(2, 1, 2), lambda a: a[..., 1:3]),
    "unsqueeze": (lambda x: x.unsqueeze(1)[1].squeeze(), lambda a: a[1]),
    "detach": (lambda x: x[1].detach(), lambda a: a[1]),
    "data": (lambda x: x.data, lambda a: a),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_shares_memory_and_version_with_its_base(name):
    x, array = numbered(2, 3, 4)
    view, expected = VIEWS[name][0](x), VIEWS[name][1](array)
    view += 100
    expected += 100
    x *= 2
    array *= 2
    assert_same(x, array)
    assert_same(view, expected)
    assert view.untyped_storage() is x.untyped_storage()
    assert view._version == x._version == 2


def test_a_view_of_a_view_has_the_first_base():
    x = flow.zeros(2, 3)
    assert x._base is None
    assert x[0][1:]._base is x


s = np.s_
INDICES = [1, -1, s[1, 2, 3], s[:, 1], s[..., ::3], s[None, 1, ..., None], s[1:, -2:, :9], s[5:], (), ..., np.int64(1)]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_basic_indexing_and_assignment_follow_numpy(index):
    x, array = numbered(2, 3, 4)
    assert_same(x[index], array[index])
    values = -np.array(array[index])
    for ours, theirs in [(7, 7), (flow.tensor(values), values), (flow.tensor(3), 3), (values * 2, values * 2)]:
        x[index], array[index] = ours, theirs
        assert_same(x, array)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (2, IndexError, "index 2 is out of bounds for dimension 0 with size 2"),
        (s[0, -4], IndexError, "index -4 is out of bounds for dimension 1 with size 3"),
        (s[0, 0, 0], IndexError, "too many indices"),
        (s[::-1], ValueError, "step"),
        (1.5, IndexError, "1.5"),
    ],
)
def test_bad_indices_are_refused(index, error, message):
    x = flow.zeros(2, 3)
    with pytest.raises(error, match=message):
        x[index]
    with pytest.raises(error, match=message):
        x[index] = 1
    assert not x.any()


OVERLAPS = {
    "forwards": lambda x: (x[1:], x[:-1]),
    "backwards": lambda x: (x[:-1], x[1:]),
    "transposed": lambda x: (x, x.T),
    "broadcast row": lambda x: (x, x[0]),
    "one element": lambda x: (x, x[0, 1]),
    "interleaved": lambda x: (x[:, ::2], x[:, 1::2]),
    "itself": lambda x: (x, x),
}


@pytest.mark.parametrize("name", OVERLAPS)
@pytest.mark.parametrize("through_numpy", [False, True])
def test_an_overlapping_write_reads_the_old_values(name, through_numpy):
    x, array = numbered(40, 40)
    (target, source), (expected, old) = OVERLAPS[name](x), OVERLAPS[name](array)
    if through_numpy:
        source = flow.from_numpy(source.numpy())
    target += source
    expected += old.copy()
    assert_same(x, array)
    target.copy_(source)
    expected[...] = OVERLAPS[name](array.copy())[1]
    assert_same(x, array)


def test_a_write_that_cannot_be_done_changes_nothing():
    x = flow.ones(3, dtype=flow.int64)
    for write, message in [
        (lambda: x.expand(2, 3).add_(1), "add_: .*share memory"),
        (lambda: x.add_(flow.ones(2, 3, dtype=flow.int64)), r"add_: .*\[2, 3\]"),
        (lambda: x.mul_(0.5), "mul_: .*float32"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            write()
    assert (x.tolist(), x._version) == ([1, 1, 1], 0)


def test_iteration_gives_views_of_the_rows():
    x, array = numbered(3, 2)
    assert [row.tolist() for row in reversed(x)] == array[::-1].tolist()
    for row in x:
        row += 1
    assert_same(x, array + 1)
    assert (6 in x, 0 in x, list(flow.zeros(0, 2))) == (True, False, [])
    for function in (iter, len):
        with pytest.raises(TypeError, match="0-dim"):
            function(flow.tensor(1))


def test_a_single_element_converts_to_python_numbers():
    x = flow.tensor([[2.5]])
    assert (float(x), int(x), bool(x), x.item(), "abc"[flow.tensor(1)]) == (2.5, 2, True, 2.5, "b")
    assert [type(flow.tensor(value).item()) for value in (True, 1, 1.0)] == [bool, int, float]
    for convert in (bool, float, int):
        with pytest.raises(RuntimeError, match=r"\[2\]"):
            convert(flow.ones(2))
    with pytest.raises(TypeError, match="integer tensor"):
        "abc"[flow.tensor(1.0)]


def test_assigning_data_keeps_the_tensor_and_leaves_old_views_behind():
    x = flow.ones(2, requires_grad=True)
    old = x.detach()
    x.data = flow.full((3,), 2.0, dtype=flow.float64)
    (x * x).sum().backward()
    assert (x.is_leaf, x.grad.tolist(), x.grad.dtype, old.tolist()) == (True, [4, 4, 4], flow.float64, [1, 1])
    with pytest.raises(RuntimeError, match="int64"):
        x.data = flow.tensor([1])


@pytest.mark.parametrize("operand", ["1", [1], object()])
def test_an_op_names_an_operand_of_the_wrong_type(operand):
    with pytest.raises(TypeError, match=f"mul: .*{type(operand).__name__}"):
        flow.mul(flow.ones(1), operand)


def test_a_subclass_that_expects_to_intercept_ops_is_refused():
    logged = type("Logged", (flow.nn.Parameter,), {"__torch_function__": classmethod(print)})
    heir = type("Logged", (logged,), {"__new__": lambda cls, data: flow.nn.Parameter.__new__(cls, data)})
    for make in logged, heir, lambda x: x.as_subclass(logged):
        with pytest.raises(NotImplementedError, match="Logged: __torch_function__"):
            make(flow.ones(1))
