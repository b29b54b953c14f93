import numpy as np
import pytest

import minitensor as flow
from minitensor import nn
from tests.support import assert_same


def network():
    return nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.BatchNorm2d(2), nn.Linear(2, 3))


def filled(model):
    return {key: flow.full_like(value, 5) for key, value in model.state_dict().items()}


def assert_refused(model, state, message, **options):
    before = repr(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, **options)
    assert repr(model.state_dict()) == before


def test_a_state_dict_shares_memory_and_takes_options():
    model = nn.Linear(2, 2)
    weight = model.state_dict()["weight"]
    assert weight.data_ptr() == model.weight.data_ptr() and not weight.requires_grad
    destination = {"other": 1}
    assert model.state_dict(destination, "net.", keep_vars=True) is destination
    assert list(destination) == ["other", "net.weight", "net.bias"] and destination["net.bias"] is model.bias


def test_loading_copies_and_casts():
    model, state = network(), filled(network().double())
    weight = model[0].weight
    assert repr(model.load_state_dict(state)) == "<All keys matched successfully>"
    state["0.weight"].zero_()
    assert model[0].weight is weight and weight.is_leaf and weight.dtype is flow.float32
    assert all((value == 5).all() for value in model.state_dict().values())


def test_a_stray_prefix_is_named():
    state = {f"module.{key}": value for key, value in filled(network()).items()}
    assert_refused(network(), state, 'have the prefix "module."')
    del state["module.2.bias"]
    with pytest.warns(UserWarning, match='have the prefix "module."'):
        network().load_state_dict(state, strict=False)


def test_a_missing_prefix_is_named():
    assert_refused(nn.Sequential({"module": network()}), filled(network()), 'lack the prefix "module."')


@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}])
def test_a_bad_last_entry_loads_nothing(options):
    state = filled(network())
    assert_refused(network(), state | {"2.bias": flow.ones(1)}, r'"2.bias".*\[1\].*\[3\]', **options)
    assert_refused(network(), state | {"2.bias": np.ones(3)}, '"2.bias" must be a tensor, not ndarray', **options)


def test_an_unwritable_buffer_loads_nothing():
    frozen = np.zeros(3, np.float32)
    frozen.flags.writeable = False
    for buffer, message in [(flow.from_numpy(frozen), "read-only"), (flow.zeros(1).expand(3), "share memory")]:
        model = nn.Linear(2, 2)
        model.register_buffer("last", buffer)
        assert_refused(model, filled(model), message)


def test_keys_that_do_not_match_are_an_error_or_the_result():
    model, state = network(), filled(network()) | {"extra": 1}
    del state["2.bias"]
    assert_refused(model, state, r'Missing key.*"2.bias".\n\tUnexpected key.*"extra"')
    assert_refused(model, dict.fromkeys(range(1000)), '"9" and 990 more')
    assert model.load_state_dict(state, strict=False) == (["2.bias"], ["extra"])
    assert (model[2].weight == 5).all()
    with pytest.raises(TypeError, match="not Sequential"):
        model.load_state_dict(model)


def test_old_weights_need_no_batch_counter():
    model, state = network(), filled(network())
    del state["1.num_batches_tracked"]
    assert model.load_state_dict(state) == ([], [])
    assert model[1].num_batches_tracked == 0


def test_a_models_own_tensors_can_swap_places():
    model = nn.BatchNorm2d(2)
    model.load_state_dict(model.state_dict() | {"weight": model.bias, "bias": model.weight})
    assert_same(model.weight, [0, 0])
    assert_same(model.bias, [1, 1])


def test_assign_takes_the_tensors_and_keeps_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad = False
    state = {key: value.double() for key, value in filled(model).items()}
    assert_refused(model, state | {"1.bias": flow.arange(2)}, '"1.bias" requires grad.*int64', assign=True)
    model.load_state_dict(state, assign=True)
    assert model[0].weight is model[1].weight and isinstance(model[0].weight, nn.Parameter)
    assert model[1].bias.data_ptr() == state["1.bias"].data_ptr()
    assert model[1].bias.requires_grad and not model[0].bias.requires_grad
