"""What every rank runs for test_parallel.py: the checks that its arguments name, one after another.

Each rank can draw every rank's samples, so it works out alone, with no wrapper, what the ranks must come to together.
"""

import contextlib
import copy
import functools
import sys
import tempfile
import time
import types
import weakref
from unittest import mock

import pytest

import minitensor as flow
import minitensor.distributed as dist
from minitensor import nn
from minitensor.distributed import rounds
from minitensor.nn.parallel import DistributedDataParallel as DDP
from minitensor.utils.checkpoint import checkpoint
from tests import nets
from tests.graph.support import Training, eager, layout_of, least_budget, mlp, ops_of, rows, sgd, weights
from tests.support import assert_close, bits, budgeted, calls_of

RANK, SIZE = flow.env.get_rank(), flow.env.get_world_size()
TINY = 100 / 2**20  # MiB, which gives each of these parameters a bucket of its own
START, FINISH = rounds.START.name, rounds.FINISH.name
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def samples(step=0, rank=RANK, device="cpu", count=4):
    return rows(count, device, seed=SIZE * step + rank)


def images(step, device="cpu", side=16):
    flow.manual_seed(SIZE * step + RANK)
    return nets.batch(device, side=side)


def loss_of(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def grads(model):
    return [x.grad if x.grad is None else bits([x.grad]) for x in model.parameters()]


def mean_grads(model, backward):
    """What `backward(model, rank)` on each of two ranks should leave, to the bit."""
    copies = [copy.deepcopy(model) for _ in range(SIZE)]
    for rank, each in enumerate(copies):
        each.zero_grad()
        backward(each, rank)
    columns = zip(*(each.parameters() for each in copies), strict=True)
    shares = ([x.grad / SIZE for x in column if x.grad is not None] for column in columns)
    return [bits([functools.reduce(flow.add, parts)]) if parts else None for parts in shares]


def assert_averages(model, backward, **options):
    expected = mean_grads(model, backward)
    backward(wrapped := DDP(model, **{"bucket_cap_mb": TINY} | options), RANK)
    assert grads(model) == expected
    return wrapped


def assert_same_on_all_ranks(tensors):
    for x in tensors:
        dist.broadcast(first := x.detach().clone(), 0)
        assert bits([x]) == bits([first])


def plain_backward(model, rank):
    loss_of(model, *samples(rank=rank)).backward()


class Branches(nn.Module):
    """`twice` is used twice, `sometimes` only on request, and `never` not at all."""

    def __init__(self):
        super().__init__()
        flow.manual_seed(0)
        self.twice, self.sometimes, self.never = (nn.Linear(8, 8) for _ in range(3))
        self.takes_branch = False

    def forward(self, x):
        x = self.twice(self.twice(x).relu())
        return self.sometimes(x) if self.takes_branch else x


# Eager mode


@check
def ranks_start_from_the_state_of_rank_0():
    def model_of(rank):
        flow.manual_seed(rank)
        model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1).half().requires_grad_(False))
        model[1](flow.randn(4, 5))
        model.register_buffer("mask", flow.arange(3) == rank, persistent=False)
        model.register_buffer("expanded", flow.randn(3).expand(2, 3))
        model.register_buffer("transposed", flow.randn(3, 2).t())
        model.register_buffer("nothing", flow.empty(0))
        model.register_buffer("large", flow.tensor(2**62 + rank))
        return model

    def state(model):
        return bits(model.parameters()), bits(model.buffers())

    assert state(DDP(model_of(RANK))) == state(model_of(0))
    assert state(DDP(model_of(RANK), broadcast_buffers=False)) == (state(model_of(0))[0], state(model_of(RANK))[1])
    assert state(DDP(model_of(RANK), forward_sync_buffers=False)) == state(model_of(0))
    assert state(DDP(model_of(RANK), init_sync=False)) == state(model_of(RANK))


@check
def ranks_whose_models_differ_all_get_an_error():
    last = RANK == SIZE - 1
    for model, options, message in (
        (nn.Linear(2, 3 + last), {}, rf"rank 0 has parameter weight, float32\[3, 2\], rank {SIZE - 1} .*\[4, 2\]"),
        (nn.Linear(2, 3, bias=not last), {}, "parameter bias.*nothing more"),
        (nn.Linear(2, 3).to(flow.float64 if last else flow.float32), {}, "float64"),
        (nn.Linear(2, 3).requires_grad_(not last), {}, "frozen parameter weight"),
        (nn.BatchNorm1d(2, track_running_stats=last), {}, "buffer running_mean"),
        (nn.Linear(2, 3), {"bucket_cap_mb": 1 + last}, "bucket_cap_mb=2"),
    ):
        with pytest.raises(RuntimeError, match=message):
            DDP(model, **options)


@check
def synchronised_batch_norm_sees_the_batches_of_all_ranks():
    """The ranks' batches differ in size, and in the last step one has no samples."""
    flow.manual_seed(0)
    alone = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(3, momentum=None), nn.Tanh(), nn.BatchNorm1d(3, affine=False))
    shared = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)), bucket_cap_mb=TINY)
    for sizes in (range(2, 2 + SIZE), range(1, 1 + SIZE), range(0, 3 * SIZE, 3)):
        x, seed = flow.randn(2, sum(sizes), 3, 5)
        expected, actual = alone(x), shared(x.split([*sizes])[RANK])
        expected.backward(seed / SIZE)
        actual.backward(seed.split([*sizes])[RANK])
        assert_close(actual, expected.split([*sizes])[RANK], 1e-5, 1e-5)
    for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-4, 1e-4)
    for ours, theirs in zip(shared.buffers(), alone.buffers(), strict=True):
        assert_close(ours.double(), theirs.double(), 1e-5, 1e-5)


@check
def ranks_equal_one_process_on_the_whole_batch():
    alone = mlp()
    whole_step, models = eager(alone), [DDP(mlp(), bucket_cap_mb=size) for size in (None, TINY)]
    steps = [eager(model) for model in models]
    for number in range(5):
        whole_step(*map(flow.cat, zip(*(samples(number, rank) for rank in range(SIZE)), strict=True)))
        for step in steps:
            step(*samples(number))
    for model in models:
        assert_same_on_all_ranks(model.parameters())
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(ours, expected)


@check
def unused_parameters_and_one_used_twice_take_one_reduction():
    def backward(model, rank):
        getattr(model, "module", model).takes_branch = rank == 1
        plain_backward(model, rank)

    for options in ({}, {"bucket_cap_mb": 1}, {"gradient_as_bucket_view": True}):
        wrapped = assert_averages(model := Branches(), backward, **options)
        assert model.never.weight.grad is None and model.sometimes.weight.grad.abs().sum() > 0
    assert calls_of(lambda: backward(wrapped, RANK)).count(START) == 6


@check
def a_wrapper_lasts_as_long_as_its_outputs():
    wrapper = DDP(layer := nn.Linear(1, 1))
    loss, reference = wrapper(flow.full((1, 1), 2.0 * RANK)).sum(), weakref.ref(wrapper)
    del wrapper
    loss.backward()
    del loss
    assert (layer.weight.grad.item(), reference()) == (SIZE - 1, None)


@check
def a_rank_that_uses_no_parameter_takes_part():
    class Optional(nn.Linear):
        def forward(self, x, rank):
            return x * 2 if rank else super().forward(x)

    flow.manual_seed(0)
    assert_averages(Optional(8, 8), lambda model, rank: model(flow.ones(8, requires_grad=True), rank).sum().backward())


@check
def buckets_go_in_order_while_backward_runs():
    model = DDP(nn.Sequential(mlp()[0], Branches()), bucket_cap_mb=300 / 2**20)  # a layer to a bucket
    loss = loss_of(model, *samples())
    with mock.patch.object(rounds, "has_arrived", wraps=rounds.has_arrived) as poll:
        calls = calls_of(loss.backward)
    assert calls.count(START) == calls.count(FINISH) == 4 and poll.call_count >= 3
    # The unused layers come first, and do not hold up the next, which is sent before the last gradient is computed.
    before_last_product = calls[: len(calls) - calls[::-1].index("matmul")]
    assert before_last_product.count(START) == 3


@check
def a_rank_that_waits_sleeps():
    model = DDP(mlp())
    plain_backward(model, RANK)
    time.sleep(0.5 * RANK)
    start = time.process_time()
    plain_backward(model, RANK)
    assert time.process_time() - start < 0.25


@check
def no_sync_keeps_gradients_for_the_next_average():
    def accumulate(block):
        def backward(model, rank):
            with block(model) if isinstance(model, DDP) else contextlib.nullcontext():
                assert START not in calls_of(lambda: loss_of(model, *samples(1, rank)).backward())
            plain_backward(model, rank)

        return backward

    assert_averages(mlp(), accumulate(DDP.no_sync))
    assert_averages(mlp(), accumulate(lambda model: mock.patch.object(model, "require_backward_grad_sync", False)))


@check
def each_forward_gets_its_average():
    model = DDP(nets.residual_net(1))
    for loss in [loss_of(model, *images(step)) for step in range(2)]:
        model.zero_grad()
        loss.backward()
        assert_same_on_all_ranks(x.grad for x in model.parameters())


@check
def outputs_may_be_hidden_in_any_object():
    class Boxed(nn.Sequential):
        def forward(self, x):
            return types.SimpleNamespace(value=super().forward(x))

    assert_averages(Boxed(*mlp()), lambda model, rank: model(samples(rank=rank)[0]).value.sum().backward())


@check
def two_models_in_one_pass():
    model = mlp()
    expected = mean_grads(model, plain_backward)
    plain_backward(nn.Sequential(DDP(model[0]), model[1], DDP(model[2])), RANK)
    assert grads(model) == expected


@check
def a_parameter_of_two_models_is_sent_once():
    layer = mlp()[0]
    expected, both = mean_grads(nn.Sequential(layer, layer), plain_backward), nn.Sequential(DDP(layer), DDP(layer))
    assert calls_of(lambda: plain_backward(both, RANK)).count(START) == 1
    assert grads(layer) == expected


@check
def a_gradient_penalty_is_averaged_once():
    def backward(model, rank):
        x = samples(rank=rank)[0].requires_grad_()
        (slope,) = flow.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    assert_averages(mlp(), backward)
    assert_averages(mlp(), lambda model, rank: loss_of(model, *samples(rank=rank)).backward(create_graph=True))


@check
def rank_0_alone_may_evaluate():
    def train(evaluates):
        model = DDP(nets.residual_net(1, dropout=0))
        step = eager(model)
        for number in range(2):
            step(*images(number))
            if evaluates:
                x = images(9)[0]
                with flow.no_grad():
                    model.eval()(x)
                model(x)
                flow.autograd.grad(model(x.requires_grad_()).sum(), x)
                nn.Graph.trace(model)(x.detach())
                model.train()
        return weights(model)

    assert train(evaluates=RANK == 0) == train(evaluates=False)


@check
def buffers_follow_rank_0():
    for options in ({}, {"broadcast_buffers": False}, {"forward_sync_buffers": False}):
        model, alone = DDP(nn.BatchNorm1d(8), **options), nn.BatchNorm1d(8)
        for step in range(2):
            loss_of(model, *samples(step)).backward()
            alone(samples(step, RANK if options else 0)[0])
        assert bits(model.buffers()) == bits(alone.buffers())


@check
def constant_buffers_do_not_spoil_a_kept_graph():
    model = DDP(nn.BatchNorm1d(8).eval())
    model.load_state_dict(model.state_dict())  # as on resuming
    loss = loss_of(model, *samples())
    for _ in range(2):
        assert calls_of(lambda: loss.backward(retain_graph=True)).count(START) == 3  # gradients, floats, and the count


@check
def a_graph_sees_a_buffer_that_only_rank_0_changed():
    model, x = DDP(nn.Sequential(mlp()[0], nn.BatchNorm1d(8)).eval()), samples()[0]
    (graph := nn.Graph.trace(model.module))(x)  # which folds the statistics into constants
    if RANK == 0:
        model.module[1].running_var.fill_(4)
    plain_backward(model, RANK)
    assert model.module[1].running_var.tolist() == [4] * 8
    assert_close(graph(x), model(x))


@check
def half_precision_is_summed_in_float32():
    model = DDP(nn.Linear(1, 2, bias=False).half())
    extremes = flow.tensor([[60000, 2.0**-24]]).half()  # too large to add, and too small to divide
    model(flow.ones(1, 1).half()).backward(extremes)
    assert bits([model.module.weight.grad]) == bits([extremes.t()])


@check
def dtypes_may_be_mixed():
    class Mixed(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x.double()).bfloat16()).float()

    model = Mixed(*mlp())
    model[0].double(), model[2].bfloat16()
    assert_averages(model, plain_backward, bucket_cap_mb=1)
    model.zero_grad()
    assert_averages(model, plain_backward, gradient_as_bucket_view=True)


@check
def parameters_may_be_thawed_later():
    model = mlp()
    model[0].requires_grad_(False)
    wrapped = assert_averages(model, plain_backward)
    model.requires_grad_().zero_grad()
    plain_backward(wrapped, RANK)
    assert grads(model) == mean_grads(model, plain_backward)


@check
def all_ranks_skip_the_step_in_which_one_overflows():
    model, scaler = DDP(mlp()), flow.GradScaler(init_scale=1024.0)
    optimizer = sgd(model)
    for overflows in (False, True, False):
        (x, y), before = samples(), weights(model)
        optimizer.zero_grad()
        with flow.autocast("cpu", flow.float16):
            loss = loss_of(model, x * (1000 if overflows and RANK == 1 else 1), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (weights(model) == before) == overflows
    assert scaler.get_scale() == 512
    assert_same_on_all_ranks(model.parameters())


def compiled_in_place(model):
    (wrapped := DDP(model)).compile(fullgraph=True)
    return wrapped


@check
def a_compiled_model_averages():
    model = mlp()
    expected = mean_grads(model, plain_backward)
    whole = functools.partial(flow.compile, fullgraph=True)
    for wrap in (lambda x: DDP(whole(x)), lambda x: whole(DDP(x)), lambda x: whole(DDP(x).forward), compiled_in_place):
        wrapped = wrap(model)
        for _ in range(3):
            model.zero_grad()
            plain_backward(wrapped, RANK)
            assert grads(model) == expected


class Checkpointed(nn.Sequential):
    run = staticmethod(checkpoint)

    def forward(self, x):
        for layer in self:
            x = self.run(layer, x)
        return x


def train_residual(device="cpu", wrap=lambda model: model, side=16, steps=2, blocks=4):
    model = wrap(nets.residual_net(blocks).to(device))
    step = eager(model := DDP(model, bucket_cap_mb=0.003))
    for number in range(steps):
        step(*images(number, device, side))
    return weights(model)


@check
def checkpoints_change_no_bit():
    expected = train_residual()
    for is_reentrant in (False, True):
        with mock.patch.object(Checkpointed, "run", functools.partial(checkpoint, use_reentrant=is_reentrant)):
            assert train_residual(wrap=lambda model: Checkpointed(*model)) == expected
    assert_averages(mlp(), lambda model, rank: checkpoint(model, samples(rank=rank)[0]).sum().backward())


class Rerun(flow.autograd.Function):
    """A checkpoint as some libraries write it, with a backward pass of its own."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, g):
        with flow.enable_grad():
            ctx.layer(ctx.x).backward(g)
        return None, ctx.x.grad


@check
def a_backward_within_another_is_averaged():
    with mock.patch.object(Checkpointed, "run", Rerun.apply):
        assert_averages(
            Checkpointed(*mlp()), lambda model, rank: model(samples(rank=rank)[0].requires_grad_()).sum().backward()
        )


def check_remat(device, **size):
    expected = train_residual(device, **size)
    flow.remat.reset_stats()
    assert train_residual(f"{device}+remat", **size) == expected
    flow.remat.set_budget(budget := flow.remat.stats().floor)
    flow.remat.reset_stats()
    assert train_residual(f"{device}+remat", **size) == expected
    assert flow.remat.stats().peak <= budget and flow.remat.stats().replays
    flow.remat.set_budget(None)


@check
def remat_changes_no_bit_and_keeps_its_budget():
    check_remat("cpu")


# Graphs


def assert_graph_equals_eager(make, batch=samples, optimizer=sgd, steps=3, **options):
    ours, theirs = (DDP(make(), bucket_cap_mb=TINY, **options) for _ in range(2))
    graph, step = Training(ours, optimizer(ours), fusion=False), eager(theirs, optimizer(theirs))
    for number in range(steps):
        assert bits([graph(*batch(number))]) == bits([step(*batch(number))])
    assert weights(ours) == weights(theirs)
    assert all(x.grad is None for x in ours.parameters())
    return graph


@check
def a_graph_equals_eager_mode():
    graph = assert_graph_equals_eager(lambda: nets.residual_net(2, dropout=0), images)
    assert_same_on_all_ranks(graph.model.state_dict().values())


@check
def a_graph_averages_before_it_clips():
    def clipping(model):
        return flow.optim.SGD([{"params": model.parameters(), "clip_grad_max_norm": 0.01}], lr=0.5)

    ours, theirs = DDP(mlp()), DDP(mlp())
    Training(ours, clipping(ours))(*samples())
    plain_backward(theirs, RANK)
    assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.01) > 0.1
    clipping(theirs).step()
    assert weights(ours) == weights(theirs)


@check
def a_graph_updates_what_any_rank_used_and_nothing_else():
    def make():
        model = Branches()
        model.takes_branch = RANK == 1
        return model

    graph = assert_graph_equals_eager(make, optimizer=lambda model: flow.optim.AdamW(model.parameters(), lr=0.1))
    assert weights(graph.model.module.never) == weights(make().never)


@check
def one_rank_alone_may_trace_again():
    assert_graph_equals_eager(mlp, lambda step: samples(step, count=4 + step * RANK))


@check
def a_graph_sends_and_polls_while_backward_runs():
    flow.manual_seed(0)
    model = DDP(nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4))), bucket_cap_mb=1)
    with mock.patch.object(rounds.START, "poll", wraps=rounds.START.poll) as poll:
        (graph := Training(model))(flow.randn(512, 512), flow.randint(512, (512,)))
    ops = ops_of(graph)
    last_product = len(ops) - ops[::-1].index("matmul")
    assert ops[:last_product].count(START) == 3 and FINISH not in ops[:last_product], ops
    assert poll.call_count >= 3


@check
def a_graph_that_accumulates_averages_once():
    ours, theirs = DDP(mlp()), DDP(mlp())
    (graph := Training(ours)).config.set_gradient_accumulation_steps(2)
    x, y = samples()
    graph(x, y)
    with theirs.no_sync():
        (loss_of(theirs, x[:2], y[:2]) / 2).backward()
    (loss_of(theirs, x[2:], y[2:]) / 2).backward()
    sgd(theirs).step()
    assert weights(ours) == weights(theirs) and ops_of(graph).count(START) == 1


@check
def all_graphs_skip_the_step_in_which_one_overflows():
    model, scaler = DDP(mlp()), flow.GradScaler(init_scale=1024.0)
    (graph := Training(model, scaler=scaler)).config.enable_amp(True)
    for overflows in (False, True, False):
        (x, y), before = samples(), weights(model)
        graph(x * (1000 if overflows and RANK == 1 else 1), y)
        assert (weights(model) == before) == graph.step_was_skipped == overflows
    assert scaler.get_scale() == 512
    assert_same_on_all_ranks(model.parameters())


@check
def a_graph_under_a_budget_changes_no_bit():
    free, tight = (Training(DDP(nets.residual_net(4, dropout=0), bucket_cap_mb=0.003)) for _ in range(2))
    tight.config.set_memory_budget(budget := least_budget(tight, *images(0)))
    for step in range(2):
        free(*images(step)), tight(*images(step))
    assert weights(tight.model) == weights(free.model)
    assert budget < free._members.cache.base.layout.total(flow.device("cpu"))


@check
def a_graph_that_streams_changes_no_bit():
    def train(spare):
        graph = Training(DDP(nets.residual_net(4, dropout=0), bucket_cap_mb=0.003))
        if spare is not None:
            flow.remat.set_budget(least_budget(graph, *images(0)) + spare, "cpu")
            graph.config.set_memory_budget(None)
        graph(*images(0)), graph(*images(1))
        return weights(graph.model), bool(layout_of(graph).streamed)

    expected, _ = train(None)
    for spare, streams in ((0, True), (RANK << 30, RANK == 0)):
        with budgeted(None):
            assert train(spare) == (expected, streams)


@check
def a_runtime_state_of_rank_0_serves_every_rank():
    first, second = (Training(DDP(nets.residual_net(1, dropout=0))) for _ in range(2))
    first._compile(*images(0))
    with tempfile.NamedTemporaryFile() as file:
        flow.save(first.runtime_state_dict(), file.name)
        state = flow.load(file.name)
    assert_same_on_all_ranks([state["exe_plan"]])
    in_a_larger_job = mock.patch("minitensor.distributed.parallel.get_world_size", lambda: 3)
    with in_a_larger_job, pytest.raises(RuntimeError, match="made with another module as 'model'"):
        second.load_runtime_state_dict(state)
    second.load_runtime_state_dict(state)
    with mock.patch.object(Training, "build", side_effect=AssertionError):
        second(*images(0))
    first(*images(0))
    assert weights(second.model) == weights(first.model)
    assert_same_on_all_ranks(second.model.state_dict().values())


# GPUs


@check
def a_gpu_averages():
    def backward(model, rank):
        getattr(model, "module", model).takes_branch = rank == 1
        x, y = samples(rank=rank)
        loss_of(model, x if isinstance(model, DDP) else x.cuda(), y.cuda()).backward()

    assert_averages(Branches().cuda(), backward, device_ids=[0])


@check
def a_graph_on_a_gpu_equals_eager_mode():
    def make():
        model = Branches().cuda()
        model.takes_branch = RANK == 1
        model.register_buffer("count", flow.tensor(RANK, device="cuda"))
        return model

    assert_graph_equals_eager(make, lambda step: samples(step, device="cuda"), steps=2)


@check
def remat_on_a_gpu_changes_no_bit_and_keeps_its_budget():
    check_remat("cuda", side=8, steps=1, blocks=2)


# Each of these leaves the ranks unable to go on, so it has to be the last of its job.


@check
def ranks_that_freeze_different_parameters_get_an_error():
    model = DDP(mlp())
    model.module[2 * (RANK == 0)].requires_grad_(False)  # the buckets still have the same sizes
    with pytest.raises(RuntimeError, match="ranks are out of step"):
        plain_backward(model, RANK)


@check
def a_backward_that_failed_half_way_is_not_passed_over():
    layer = mlp()[0]
    model = DDP(Checkpointed(layer, layer))
    runs = iter([Rerun.apply, lambda layer, x: layer(x)])
    with mock.patch.object(Checkpointed, "run", staticmethod(lambda *args: next(runs)(*args))):
        loss = model(samples()[0].requires_grad_()).sum()
    model.module.register_buffer("unsent", flow.zeros(1))  # which goes last
    with pytest.raises(RuntimeError, match="too late for its gradient to be averaged"):
        loss.backward()
    with pytest.raises(RuntimeError, match="earlier backward"):
        plain_backward(model, RANK)


if __name__ == "__main__":
    dist.init_process_group()
    for name in sys.argv[1:]:
        if "gpu" in name:
            flow.cuda.set_device(0)  # each rank has an emulator of its own
        CHECKS[name]()
        dist.barrier()
        if RANK == 0:
            print(name, flush=True)
