"""What goes into a compiled call and comes out: tensors that share memory, containers and objects."""

import collections
import dataclasses
import types

import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from minitensor.graph.compiled.tracing import trace
from tests.compile.support import check_as_eager, is_compiled, mlp, plans_of, rows, whole
from tests.support import bits

FUNCTIONS = {
    "its input": lambda x: (x, x * 2),
    "views of its input": lambda x: (x[1:], x.t(), x.detach()),
    "one tensor twice": lambda x: [y := x * 2, y],
    "two alike": lambda x: (x * 2, x * 2, x.clone()),
    "views of a result": lambda x: ((y := x * 2)[1:], y.t(), y.detach(), y),
    "views alone": lambda x: (x * 2).chunk(2),
    "a view with no history": lambda x: (y := x * 2, flow.no_grad()(y.unsqueeze)(0)),
    "a write": lambda x: (x.mul_(2), x + 1),
    "a write to a part": lambda x: (x[1:].mul_(2), x + 1),
    "a write that is not returned": lambda x: [x.relu_() * 2],
    "constants": lambda x: (flow.ones(2), flow.tensor([1.0, 2.0]), x + 1),
}
LAYOUTS = {"plain": lambda x: x, "a slice": lambda x: x[3:, 1:], "transposed": lambda x: x.t()}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_share_memory_and_history_as_in_eager_mode(name, needs_grad, layout):
    def outcome(function):
        leaf = rows(8).requires_grad_(needs_grad)
        x = LAYOUTS[layout](base := leaf + 0)
        found = [x, *function(x)]
        facts = [(y.stride(), y.storage_offset(), y.requires_grad, y._version > 0) for y in found]
        sharing = [(y is z, y._storage is z._storage) for y in found for z in found]
        values = bits([base, *found])
        if needs_grad:
            sum((y * place).sum() for place, y in enumerate([base, *found], 1)).backward()
        with flow.no_grad():
            found[1].add_(1)  # which must not reach the next call
        return facts, sharing, values, needs_grad and leaf.grad.tolist()

    compiled = whole(FUNCTIONS[name])
    assert outcome(compiled) == outcome(compiled) == outcome(FUNCTIONS[name])
    assert [plan.hits for plan in plans_of(compiled)] == [1]


def test_a_write_to_a_leaf_is_eager_modes_error():
    compiled, leaf = flow.compile(lambda x: x.add_(1)), rows().requires_grad_()
    compiled((leaf + 0)[1:])
    for x in (leaf, leaf[1:]):
        with pytest.raises(RuntimeError, match="leaf tensor that requires grad"):
            compiled(x)
    assert bits([leaf]) == bits([rows()])


def test_inputs_that_overlap_where_one_is_written():
    def function(x, y):
        return x.add_(1) * y

    compiled = whole(function)
    compiled(rows(), rows())
    for other in (lambda x: x, lambda x: x[:], lambda x: flow.from_numpy(x.numpy())):
        assert bits([compiled(x := rows(), other(x))]) == bits([(rows() + 1).square()])


def test_a_view_by_an_offset_into_the_inputs_storage():
    compiled, x = whole(lambda x: x.as_strided((2,), (1,), 1) + 0), flow.arange(32.0)
    assert compiled(x[:8]).tolist() == compiled(x[8:16]).tolist() == [1, 2]


def test_a_parameter_that_is_returned_or_viewed():
    weight = nn.Parameter(rows())
    same, row, product = whole(lambda x: (weight, weight[0], x * weight))(rows())
    (row.sum() + product.sum()).backward()
    assert same is weight and row._storage is weight._storage
    assert bits([weight.grad]) == bits([rows() + flow.tensor([[1.0], [0], [0], [0]])])


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Output(collections.OrderedDict):
    """As transformers has: its items are attributes too, and it cannot be changed."""

    def __init__(self, **items):
        for name, value in items.items():
            super().__setitem__(name, value)
        vars(self).update(items)

    def __setitem__(self, key, value):
        raise TypeError


def test_nested_containers_and_objects():
    def function(pair, *, options):
        y = pair.first.value * options["scale"] + pair.second[0][options["part"]].sum()
        return Output(y=y, rest=[Slotted(y.shape), types.SimpleNamespace(pair=pair.second), {0.5, None}])

    compiled = whole(function)
    for seed in range(2):
        pair = Pair(Slotted(rows(seed=seed)), [rows(seed=2)])
        found, expected = (f(pair, options={"scale": 2.0, "part": slice(1, 3)}) for f in (compiled, function))
        assert type(found) is Output and found.y is found["y"] and bits([found.y]) == bits([expected.y])
        assert found.rest[0] == Slotted((4, 8)) and found.rest[1].pair is pair.second and found.rest[2] == {0.5, None}
    assert [plan.hits for plan in plans_of(compiled)] == [1]


def test_a_defaultdict():
    found = whole(lambda x: collections.defaultdict(list, doubled=x * 2))(flow.ones(()))
    assert found["doubled"].item() == 2 and found["other"] == []


class Cache:
    def __init__(self):
        self.keys, self.length, self.latest = flow.zeros(4, 8), flow.tensor([0]), [flow.zeros(1, 8)]

    def update(self, x):
        self.keys.index_copy_(0, self.length, x)
        self.length.add_(1)
        self.latest[0] = x * 2
        return self.keys


def test_a_cache_is_written_where_it_lies_and_another_needs_no_trace():
    compiled = whole(lambda x, cache: (cache.update(x).sum(0), cache))
    for cache in (Cache(), Cache()):
        keys, latest = cache.keys, cache.latest
        for row in rows().split(1):
            total, returned = compiled(row.clone(), cache)
        assert returned is cache and cache.keys is keys and cache.latest is latest
        assert bits([keys, total, latest[0]]) == bits([rows(), rows().sum(0), row * 2])
    assert [plan.hits for plan in plans_of(compiled)] == [7]


class Marker:
    pass


@pytest.mark.parametrize("order", [1, -1])
def test_an_argument_that_the_function_also_knows_by_name(order):
    missing = Marker()
    compiled = whole(lambda x, given: x + (given is missing))
    for given in [missing, Marker()][::order] * 40:
        assert compiled(flow.zeros(()), given).item() == (given is missing)


def test_modules_generators_and_arrays_as_arguments():
    def function(x, layer, generator, array):
        return layer(x) + flow.rand(8, generator=generator) * float(array[0])

    compiled, layer, generator, array = whole(function), mlp(), flow.Generator(), np.ones(1)
    for array[0] in (1, 1, 2, 2, 2):
        found = [f(rows(), layer, generator.manual_seed(3), array) for f in (compiled, function)]
        assert bits(found[:1]) == bits(found[1:])


def test_numbers_that_compare_equal_are_told_apart():
    compiled = whole(lambda x, number: 1 / (x * number))
    for number in (0.0, -0.0, 0, False) * 20:
        assert bits([compiled(x := flow.ones(1), number)]) == bits([1 / (x * number)])


def test_one_tensor_as_query_key_and_value():
    flow.manual_seed(0)
    check_as_eager(nn.MultiheadAttention(8, 2), lambda model: model(x := rows(), x, x)[:1], calls=1)


def test_a_bad_index_is_an_error_that_names_the_line():
    compiled = whole(lambda x, index: x.mul_(2)[index] + 1)
    compiled(rows(), flow.tensor([1]))
    with pytest.raises(IndexError, match=r"\[index\] \+ 1"):
        compiled(rows(), flow.tensor([9]))


def or_zeros(function, error):
    def careful(x):
        try:
            return function(x)
        except error:
            return flow.zeros(())

    return whole(careful)


@pytest.mark.slow
def test_the_function_can_catch_a_bad_index():
    compiled = or_zeros(lambda index: flow.arange(4.0)[index], IndexError)
    assert [compiled(flow.tensor([at])).item() for at in (1, 9, 2)] == [1, 0, 2]


@pytest.mark.slow
def test_the_function_can_catch_a_failed_factoring():
    compiled = or_zeros(flow.linalg.cholesky, flow.linalg.LinAlgError)
    assert [compiled(flow.tensor([[x]])).item() for x in (4.0, -4.0, 9.0)] == [2, 0, 3]


@pytest.mark.slow
def test_the_function_can_catch_any_error_of_a_kernel():
    compiled = or_zeros(lambda divisor: 6 // divisor, RuntimeError)
    assert [compiled(flow.tensor(x)).item() for x in (2, 0, 3)] == [3, 0, 2]


def looking_up(count, index):
    try:
        with flow.no_grad():
            return flow.arange(4.0)[index] + count.add_(1)
    except TypeError:
        raise
    except (KeyError, IndexError):
        return count.add_(10) * 1


def looking_up_anyhow(count, index):
    try:
        try:
            return count.add_(1) + flow.arange(4.0)[index]
        finally:
            count.mul_(2)
    except:  # noqa: E722
        return -count


@pytest.mark.parametrize("function", [looking_up, pytest.param(looking_up_anyhow, marks=pytest.mark.slow)])
def test_a_function_that_writes_can_catch_a_bad_index(function):
    def outcome(function):
        count = flow.zeros(1)
        return [function(count, flow.tensor([at])).item() for at in (1, 9, 2)], count.item()

    assert outcome(whole(function)) == outcome(function)


def test_what_is_written_is_not_copied_for_an_except_that_cannot_catch(monkeypatch):
    def function(x, index):
        try:
            with flow.no_grad():
                return x.mul_(2)[index] + 1
        except TypeError:
            return None
        finally:
            flow._check(len(x) > 0)

    monkeypatch.setattr("minitensor.graph.compiled.plan.copies_of", None)
    assert bits([whole(function)(rows(), index := flow.tensor([1]))]) == bits([function(rows(), index)])


@pytest.mark.slow
def test_an_op_whose_result_is_unused_still_raises():
    def is_positive(x):
        try:
            flow.linalg.cholesky(x).add_(1)
        except flow.linalg.LinAlgError:
            return False
        return True

    compiled = whole(is_positive)
    assert [compiled(flow.tensor([[x]], requires_grad=True)) for x in (4.0, -4.0, 9.0)] == [True, False, True]
    table = flow.arange(4.0)
    for function in (lambda at: (table[at], at + 1)[1], lambda at: (table[flow.tensor([9])], at + 1)[1]):
        with pytest.raises(IndexError):
            whole(function)(flow.tensor([9]))


@pytest.mark.slow
def test_a_failed_check_leaves_the_writes_and_draws_of_eager_mode():
    def outcome(wrap):
        def function(x):
            before.add_(flow.rand(()))
            flow._check_tensor_all_with(ValueError, x.neg_() > 0, lambda: "not positive")
            after.add_(flow.rand(()))

        flow.manual_seed(0)
        before, after, x, function = flow.zeros(()), flow.zeros(()), -flow.ones(2), wrap(function)
        function(x)
        with pytest.raises(ValueError, match="not positive"):
            function(x)
        return bits([before, after, x, flow.rand(())])

    assert outcome(whole) == outcome(lambda function: function)


def test_a_check_of_values_holds_at_every_call():
    def function(x):
        flow._check_tensor_all_with(ValueError, x > 0, lambda: "not positive")
        return x * 2

    compiled = whole(function)
    assert compiled(flow.ones(2)).tolist() == [2, 2]
    with pytest.raises(ValueError, match="not positive"):
        compiled(flow.zeros(2))


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


def test_a_dict_that_is_its_own_attributes():
    def function(batch):
        batch.x = batch.x + 1
        batch["y"] = batch["x"] * 2
        return AttributeDict(z=batch.y + 1)

    compiled = whole(function)
    for _ in range(2):
        result = compiled(batch := AttributeDict(x=flow.ones(())))
        assert (batch["x"].item(), batch.y.item(), result["z"].item()) == (2, 4, 5)
        assert vars(batch) is batch and vars(result) is result


def test_a_tensor_that_the_function_also_knows_keeps_its_identity():
    a, b = flow.ones(()), flow.ones(())
    gains = {a: 3}
    compiled = whole(lambda x: x * gains.get(x, 1))
    assert [compiled(x).item() for x in (a, b, a, b)] == [3, 1, 3, 1]


def test_many_such_tensors_cost_few_traces(monkeypatch):
    gains, traces = {flow.ones(()): gain for gain in range(100)}, []
    monkeypatch.setattr("minitensor.graph.compiled.function.trace", lambda *given: traces.append(1) or trace(*given))
    compiled = whole(lambda x: x * gains.get(x, 0))
    assert [compiled(x).item() for x in [*gains] * 2] == [*range(100)] * 2
    assert len(traces) <= 3


def test_inputs_that_the_module_only_holds_share_a_plan():
    (model := mlp()).batches = [rows(seed=seed) for seed in range(4)]
    compiled = whole(model)
    assert all(is_compiled(compiled(x)) for x in model.batches) and len(plans_of(compiled)) == 1
