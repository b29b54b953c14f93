"""The settings and the questions about devices that PyTorch's libraries use."""

import pytest

import minitensor as flow
from minitensor import backends


def test_fp32_precision_is_the_tf32_switches():
    def switches():
        return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.fp32_precision

    for precision, expected in ("tf32", (True, True)), ("ieee", (False, False)), ("none", (False, True)):
        backends.fp32_precision = precision
        assert switches() == (*expected, precision)
    with pytest.raises(ValueError, match="not 'bf16'"):
        backends.cudnn.conv.fp32_precision = "bf16"


def test_cudnn_flags_last_for_a_block():
    with backends.cudnn.flags(allow_tf32=False):
        assert (backends.cudnn.enabled, backends.cudnn.conv.fp32_precision) == (False, "ieee")
    assert backends.cudnn.enabled is backends.cudnn.allow_tf32 is True


def test_determinism_is_remembered():
    flow.use_deterministic_algorithms(True, warn_only=True)
    assert (flow.are_deterministic_algorithms_enabled(), flow.get_deterministic_debug_mode()) == (True, 1)
    flow.set_deterministic_debug_mode("default")
    assert not flow.are_deterministic_algorithms_enabled()
    with pytest.raises(ValueError, match="not 3"):
        flow.set_deterministic_debug_mode(3)


@pytest.mark.parametrize("enabled", [True, False])
def test_fork_rng(enabled):
    with flow.random.fork_rng(enabled=enabled):
        inside = flow.rand(3).tolist()
    assert (flow.rand(3).tolist() == inside) is enabled


def test_mps_can_be_named_but_not_used():
    assert flow.device("mps") != flow.device("cpu")
    for use in lambda: flow.ones(1, device="mps"), lambda: flow.ones(1).to(flow.device("mps")):
        with pytest.raises(RuntimeError, match="there is no device 'mps'"):
            use()


def test_each_device_has_its_module():
    assert (flow.get_device_module("cpu"), flow.get_device_module("cuda:1")) == (flow.cpu, flow.cuda)
    with pytest.raises(RuntimeError, match="none for 'meta'"):
        flow.get_device_module("meta")


def test_streams_are_one_queue(cuda):
    side, states = flow.cuda.Stream(), flow.cuda.get_rng_state_all()
    with flow.cuda.stream(side):
        x = flow.tensor([1.0, 2.0]).to(cuda, non_blocking=True)
        event = side.record_event()
    flow.cuda.current_stream().wait_stream(side), event.wait(), side.synchronize()
    assert (x.tolist(), event.query(), event.device) == ([1, 2], True, cuda)
    drawn = flow.rand(3).tolist()
    flow.cuda.set_rng_state_all(states)
    assert flow.rand(3).tolist() == drawn
