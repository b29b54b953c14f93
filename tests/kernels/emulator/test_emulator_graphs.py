"""Capturing work, and replaying it."""

import numpy as np
import pytest

from minitensor_kernels.cuda.driver import CudaError
from tests.kernels.emulator.rig import Rig, kernel

ADD = kernel("ld.global.u64 %d0, [%x]; add.u64 %d0, %d0, %amount; st.global.u64 [%x], %d0;", "x amount")
ONES = np.ones(2, np.int64)


def add(rig, x, amount=1):
    rig.launch(ADD, x, amount, block=1)


def captured(gpu, step):
    private = Rig(gpu)
    return gpu.capture(private.stream, lambda: step(private))


def read(rig, x):
    return rig.download(x, 2, np.int64).tolist()


@pytest.mark.parametrize("lazy", [True, False])
def test_work_runs_in_order_at_each_replay_and_not_before(lazy):
    rig = Rig(lazy=lazy)
    gpu, x = rig.gpu, rig.upload(ONES)

    def step():
        add(rig, x, 10)
        gpu.copy(x + 8, x, 8, "within", rig.stream)
        gpu.clear(x, 8, rig.stream)
        add(rig, x, 200)

    graph = gpu.capture(rig.stream, step)
    for expected in ([1, 1], [200, 11], [200, 210]):
        assert read(rig, x) == expected
        gpu.launch_graph(graph, rig.stream)


@pytest.mark.parametrize("run_kernels", [True, False])
def test_kernels_count_when_they_are_replayed(run_kernels):
    rig = Rig(run_kernels=run_kernels)
    gpu, x, private, default = rig.gpu, rig.upload(ONES), Rig(rig.gpu), Rig(rig.gpu)
    default.stream = 2
    graph = gpu.capture(private.stream, lambda: [add(each, x) for each in (private, rig, default, private, private)])
    with pytest.raises(ZeroDivisionError):
        gpu.capture(private.stream, lambda: (add(private, x), 1 / 0))
    assert (gpu.launches, gpu.graph_launches) == (2, 0)
    for _ in range(2):
        gpu.launch_graph(graph, rig.stream)
    add(private, x)
    assert (gpu.launches, gpu.graph_launches) == (9, 2)


def test_a_replay_is_profiled():
    rig = Rig()
    x = rig.upload(ONES)
    graph = captured(rig.gpu, lambda private: add(private, x))
    rig.gpu.profile = []
    rig.gpu.launch_graph(graph, rig.stream)
    rig.synchronize()
    assert [launch.bytes_read for launch in rig.gpu.profile] == [8]


def test_a_launch_waits_for_the_one_before_and_outlives_the_graph():
    first = Rig()
    gpu, second, x = first.gpu, Rig(first.gpu), first.upload(ONES)
    graph = captured(gpu, lambda private: add(private, x))
    gpu.launch_graph(graph, first.stream)
    gpu.launch_graph(graph, second.stream)
    gpu.destroy_graph(graph)
    assert read(second, x) == [3, 1]
    for use in (lambda: gpu.launch_graph(graph, first.stream), lambda: gpu.destroy_graph(graph)):
        with pytest.raises(CudaError, match="no graph"):
            use()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (add, "use after free"),
        (lambda rig, x: rig.gpu.clear(x, 8, rig.stream), "no device allocation"),
        (lambda rig, x: rig.gpu.copy(x, x + 8, 8, "within", rig.stream), "no device allocation"),
    ],
)
def test_only_a_pending_replay_holds_memory(step, message):
    rig = Rig()
    gpu, x = rig.gpu, rig.upload(ONES)
    rig.synchronize()
    graph = captured(gpu, lambda private: step(private, x))
    gpu.launch_graph(graph, rig.stream)
    with pytest.raises(CudaError, match="still needs"):
        gpu.free(x)
    rig.synchronize()
    gpu.free(x)
    with pytest.raises(CudaError, match=message):
        gpu.launch_graph(graph, rig.stream) or rig.synchronize()


def test_a_replay_sees_what_is_committed_at_its_launch():
    rig = Rig()
    gpu, reservation = rig.gpu, rig.gpu.reserve(1)
    assert reservation.commit(1)
    graph = captured(gpu, lambda private: add(private, reservation.address))
    reservation.trim(0)
    gpu.launch_graph(graph, rig.stream)
    with pytest.raises(CudaError, match="out of bounds"):
        rig.synchronize()
    assert reservation.commit(1)
    gpu.clear(reservation.address, 16, rig.stream)
    gpu.launch_graph(graph, rig.stream)
    assert read(rig, reservation.address) == [1, 0]


@pytest.mark.parametrize(
    "forbidden",
    [
        lambda rig: rig.synchronize(),
        lambda rig: rig.upload(ONES),
        lambda rig: rig.gpu.record_event(rig.gpu.create_event(), rig.stream),
        lambda rig: rig.gpu.wait_event(rig.stream, rig.gpu.create_event()),
        lambda rig: rig.gpu.launch_graph(captured(rig.gpu, id), rig.stream),
    ],
)
def test_a_forbidden_call_spoils_the_capture_but_not_the_stream(forbidden):
    rig = Rig()
    x = rig.upload(ONES)

    def step():
        add(rig, x)
        with pytest.raises(CudaError, match="is capturing"):
            forbidden(rig)

    with pytest.raises(CudaError, match="spoilt"):
        rig.gpu.capture(rig.stream, step)
    assert read(rig, x) == [1, 1]


def test_a_capture_checks_its_stream_and_its_work():
    rig = Rig()
    gpu, x = rig.gpu, rig.upload(ONES)
    for message, stream, step in [
        ("default stream", 1, list),
        ("no stream", 99, list),
        ("capturing already", rig.stream, lambda: gpu.capture(rig.stream, list)),
        ("out of bounds", rig.stream, lambda: gpu.clear(x, 17, rig.stream)),
        ("cannot launch", rig.stream, lambda: rig.launch(ADD, x, 1, block=1025)),
    ]:
        with pytest.raises(CudaError, match=message):
            gpu.capture(stream, step)
    assert read(rig, x) == [1, 1]
