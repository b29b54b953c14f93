import copy
import math

import pytest

import minitensor as flow
from minitensor import nn, optim
from minitensor.amp import GradScaler, StaticGradScaler
from minitensor.nn.graph import GraphModule
from minitensor.optim import lr_scheduler
from tests import nets
from tests.graph.support import Training, count_traces, eager, mlp, rows, sgd, steps_of, weights
from tests.support import assert_close, bits

SCALE = "System-Train-DynamicLossScale-{}-LossScale"


def train_net(device, make_step, steps=3):
    model = nets.residual_net(2).to(device)
    step = make_step(model)
    return [*(step(*nets.batch(device)) for _ in range(steps)), *model.state_dict().values(), flow.rand(2)]


def test_without_fusion_every_bit_is_eager_modes(plain):
    assert bits(train_net(plain, lambda model: Training(model, fusion=False))) == bits(train_net(plain, eager))


def test_fusion_changes_only_the_rounding_of_batch_statistics(plain, monkeypatch):
    monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)
    for ours, theirs in zip(train_net(plain, Training), expected := train_net(plain, eager), strict=True):
        assert_close(ours, theirs, 1e-4, 1e-5)
    monkeypatch.setattr("minitensor.graph.passes.fuse_statistics", lambda program: program)
    monkeypatch.setattr("minitensor.graph.passes.cheap_recomputation._SMALL", 512)
    assert bits(train_net(plain, Training)) == bits(expected)


OPTIMIZERS = {
    "SGD": lambda params: optim.SGD(params, 0.1, 0.9, dampening=0.5, weight_decay=0.01),
    "Adam": lambda params: optim.Adam(params, amsgrad=True),
    "AdamW": optim.AdamW,
    "RMSprop": lambda params: optim.RMSprop(params, momentum=0.5, centered=True),
    "Adagrad": lambda params: optim.Adagrad(params, lr_decay=0.1, initial_accumulator_value=0.5),
    "Adadelta": optim.Adadelta,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("plain", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True)
def test_optimizers_share_their_state_with_eager_steps(name, plain):
    def run(second):
        model = mlp(plain)
        optimizer = OPTIMIZERS[name](model.parameters())
        steps = second(model, optimizer), eager(model, optimizer)
        for seed, which in enumerate([0, 0, 1, 0, 1]):
            steps[which](*rows(4, plain, seed))
        return weights(model)

    assert run(Training) == run(eager)


def test_batches_of_8_8_5_8_with_adam_make_two_plans_and_one_state(plain, monkeypatch):
    def run(make):
        model = mlp(plain)
        step = make(model, optimizer := optim.Adam(model.parameters()))
        losses = [step(*rows(count, plain)) for count in (8, 8, 5, 8)]
        return bits(losses), weights(model), [state["step"].item() for state in optimizer.state.values()]

    traced = count_traces(monkeypatch)
    assert run(Training) == run(eager)
    assert traced == [(8, 8), (5, 8)]


@pytest.mark.parametrize(
    "make_schedule", [lambda x: lr_scheduler.ExponentialLR(x, 0.97), lambda x: lr_scheduler.OneCycleLR(x, 0.1, 102)]
)
def test_100_scheduled_rates_and_one_set_by_hand_need_one_trace(make_schedule, plain, monkeypatch):
    def run(make):
        model, batch = mlp(plain), rows(4, plain)
        step = make(model, optimizer := sgd(model), make_schedule(optimizer))
        for _ in range(100 if plain.type == "cpu" else 10):
            step(*batch)
        optimizer.param_groups[0]["lr"] = 0.5
        step(*batch)
        return weights(model), optimizer.param_groups[0]["lr"]

    traced = count_traces(monkeypatch)
    assert (run(Training), len(traced)) == (run(eager), 1)


def test_options_that_select_code_frozen_layers_and_loaded_state_are_followed():
    def run(make):
        model = mlp()
        step = make(model, optimizer := sgd(model))
        step(*rows(4))
        saved = copy.deepcopy(optimizer.state_dict())
        for change in (
            lambda: optimizer.param_groups[0].update(weight_decay=0.1, nesterov=True),
            lambda: model[0].requires_grad_(False),
            lambda: optimizer.load_state_dict(saved),
            optimizer.state.clear,
        ):
            change()
            step(*rows(4))
        return weights(model)

    assert run(Training) == run(eager)


def test_grad_is_left_alone():
    model = mlp()
    model[0].weight.grad = mine = flow.ones(8, 8)
    Training(model)(*rows(4))
    assert model[0].weight.grad is mine and model[0].bias.grad is None and mine.sum().item() == 64
    eager(other := mlp())(*rows(4))
    assert weights(model) == weights(other)


def test_accumulation_averages_gradients_and_joins_outputs(plain):
    ours, theirs = mlp(plain), mlp(plain)
    graph, optimizer = Training(ours), sgd(theirs)
    graph.config.set_gradient_accumulation_steps(4)
    for seed in range(3):
        (x, y), losses = rows(8, plain, seed), []
        optimizer.zero_grad()
        for start in range(0, 8, 2):
            losses.append(nn.functional.cross_entropy(theirs(x[start : start + 2]), y[start : start + 2]))
            (losses[-1] / 4).backward()
        optimizer.step()
        assert bits([graph(x, y)]) == bits([flow.stack(losses)])
    assert weights(ours) == weights(theirs)
    with pytest.raises(ValueError, match=r"\[6, 8\] cannot be cut into 4"):
        graph(*rows(6, plain))


def test_clipping_by_group_and_two_optimizers(plain):
    def optimizers(model):
        group = {"params": list(model[0].parameters()), "clip_grad_max_norm": 0.01, "clip_grad_norm_type": 2.0}
        return optim.SGD([group], lr=1), sgd(model[2])

    ours, theirs, (x, y) = mlp(plain), mlp(plain), rows(4, plain)
    first, second = optimizers(ours)
    graph = Training(ours, first)
    graph.add_optimizer(second)
    graph(x, y)
    nn.functional.cross_entropy(theirs(x), y).backward()
    assert nn.utils.clip_grad_norm_(theirs[0].parameters(), 0.01) > 0.1
    [optimizer.step() for optimizer in optimizers(theirs)]
    assert weights(ours) == weights(theirs)


def test_a_loss_that_is_no_scalar_is_averaged():
    class Unreduced(Training):
        def build(self, x, y):
            nn.functional.cross_entropy(self.model(x), y, reduction="none").backward()

    Unreduced(ours := mlp())(*rows(4)), eager(theirs := mlp())(*rows(4))
    assert weights(ours) == weights(theirs)


def test_activation_checkpointing_runs_a_block_again_with_the_same_bits(plain):
    def checkpointed(model):
        model[0].to(GraphModule).activation_checkpointing = True
        graphs.append(Training(model))
        return graphs[0]

    graphs = []
    assert bits(train_net(plain, checkpointed)) == bits(train_net(plain, Training))
    ops = steps_of(graphs[0])
    assert (ops.count("conv2d_statistics"), ops.count("update_running_statistics")) == (3, 2)


@pytest.mark.parametrize("dtype", [flow.float16, pytest.param(flow.bfloat16, marks=pytest.mark.slow)])
def test_amp_has_the_bits_of_autocast_with_an_eager_scaler(dtype, plain):
    def compiled(model):
        graph = Training(model, scaler=GradScaler(init_scale=2.0**18, growth_interval=2), fusion=False)
        graph.config.enable_amp(True, dtype=dtype)
        return graph

    def by_hand(model):
        optimizer, scaler = sgd(model), GradScaler(init_scale=2.0**18, growth_interval=2)

        def step(x, y):
            optimizer.zero_grad()
            with flow.autocast(plain.type, dtype):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update()
            return loss

        return step

    results = train_net(plain, compiled, steps=5)
    assert bits(results) == bits(train_net(plain, by_hand, steps=5)) and results[5].dtype is flow.float32


def half_precision(model, **options):
    graph = Training(model, **options)
    graph.config.enable_amp(True)
    return graph


def test_from_2_to_the_30_the_scale_halves_on_each_overflow_and_settles(plain):
    graph, batch = half_precision(mlp(plain), scaler=GradScaler(2**30)), rows(4, plain)
    scale, history = graph.state_dict()[SCALE.format(graph.name)], []
    assert (scale.shape, scale.item()) == ((1,), 2**30)
    for _ in range(20):
        graph(*batch)
        history.append((graph.step_was_skipped, math.log2(scale.item())))
    skips = sum(skipped for skipped, _ in history)
    assert 5 < skips < 18
    assert history == [(True, 29 - n) for n in range(skips)] + [(False, 30 - skips)] * (20 - skips)


def test_an_overflow_on_step_1_leaves_adams_count_and_the_schedule(plain):
    model = mlp(plain)
    optimizer, before = optim.Adam(model.parameters(), lr=0.1), weights(model)
    schedule = lr_scheduler.ExponentialLR(optimizer, 0.5)
    graph = half_precision(model, optimizer=optimizer, schedule=schedule, scaler=GradScaler(2**30, 2.0, 2**-20))

    def progress():
        step = graph.state_dict()["System-Train-TrainStep"].item()
        return graph.step_was_skipped, step, optimizer.state[model[0].weight]["step"].item(), schedule.get_last_lr()

    graph(*rows(4, plain))
    assert (progress(), weights(model)) == ((True, 0, 0, [0.1]), before)
    graph(*rows(4, plain))
    assert progress() == (False, 1, 1, [0.05])


def test_a_loss_that_is_always_nan_touches_nothing_and_warns(plain):
    model, (x, y) = mlp(plain), rows(4, plain)
    graph, before = Training(model, scaler=(scaler := GradScaler(4.0))), weights(model)
    with pytest.warns(RuntimeWarning, match="even though the loss scale is down to 1"):
        for _ in range(12):
            graph(x * math.nan, y)
    assert (scaler.get_scale(), weights(model)) == (1, before)


@pytest.mark.parametrize("scaler", [StaticGradScaler(1024), GradScaler(enabled=False)])
def test_a_static_or_disabled_scaler_has_no_variables_and_changes_no_bit(scaler):
    graph = Training(ours := mlp(), scaler=scaler)
    graph(*rows(4)), eager(theirs := mlp())(*rows(4))
    assert weights(ours) == weights(theirs) and not any("LossScale" in key for key in graph.state_dict())


class Recomputed(flow.autograd.Function):
    """Its backward starts another pass."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with flow.enable_grad():
            ctx.layer(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return None, x.grad


def clipping(model, x):
    model(x).square().sum().backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def adversarial(model, x):
    model(x := x.detach().requires_grad_()).square().sum().backward()
    model(x.detach() + x.grad).square().sum().backward()
    return model[0].weight.grad * 1


def penalised(model, x):
    model(x).square().sum().backward(create_graph=True)
    (penalty := model[0].weight.grad.square().sum()).backward()
    return penalty


def by_hand(model, x):
    (model[0].bias.grad,) = flow.autograd.grad(loss := model(x).square().sum(), model[0].bias)
    return loss


def reentrant(model, x):
    (loss := Recomputed.apply(model[1:], model[0](x)).square().sum()).backward()
    return loss


@pytest.mark.parametrize("step", [clipping, adversarial, penalised, by_hand, reentrant])
def test_build_has_true_gradients_under_a_scaler(step):
    ours, theirs, (x, _) = mlp(), mlp(), rows(4)
    graph = nn.Graph.trace(lambda x: step(ours, x))
    graph.add_optimizer(sgd(ours))
    graph.set_grad_scaler(GradScaler(1024.0))
    assert_close(graph(x), step(theirs, x).detach())
    sgd(theirs).step()
    for found, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(found.detach(), wanted.detach())


def test_clipping_in_build_hides_no_overflow():
    def build(x):
        (model(x).sum() * 1e10).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)

    graph, before = nn.Graph.trace(build), weights(model := mlp())
    graph.add_optimizer(sgd(model))
    graph.set_grad_scaler(GradScaler(2.0**120))
    graph(rows(4)[0])
    assert graph.step_was_skipped and weights(model) == before


def test_a_gradient_hook_counts_from_when_it_is_added_until_it_is_removed():
    model = mlp()
    (graph := Training(model, optim.SGD(model.parameters(), lr=0.1)))(*rows(4))
    before = bits([model[0].weight])
    with model[0].weight.register_hook(flow.zeros_like):
        graph(*rows(4))
    assert bits([model[0].weight]) == before
    graph(*rows(4))
    assert bits([model[0].weight]) != before


def test_a_gan_whose_build_thaws_and_freezes_its_critic():
    def train(in_graph):
        maker, _, critic = model = mlp()
        optimizers = [optim.Adam(maker.parameters()), optim.Adam(critic.requires_grad_(False).parameters())]

        def build(x):
            critic.requires_grad_(True)(maker(x).detach()).square().mean().backward()
            critic.requires_grad_(False)(maker(x)).mean().backward()

        graph = nn.Graph.trace(build)
        for optimizer in optimizers:
            graph.add_optimizer(optimizer)
        for seed in range(3):
            model.zero_grad()
            (graph if in_graph else build)(rows(4, seed=seed)[0])
            for optimizer in () if in_graph else optimizers:
                optimizer.step()
        return weights(model)

    assert train(True) == train(False)


def test_a_layer_that_build_freezes_at_its_end_is_trained_once():
    model = mlp()
    graph = nn.Graph.trace(lambda x: (model(x).sum().backward(), model[0].requires_grad_(False))[0])
    graph.add_optimizer(sgd(model))
    seen = [weights(model[0])]
    for _ in range(2):
        graph(rows(4)[0])
        seen.append(weights(model[0]))
    assert seen[0] != seen[1] == seen[2]


def test_a_scaler_is_followed_to_another_device_and_back(emulate):
    emulate()
    scaler = GradScaler(init_scale=1.0, growth_interval=1)
    here, there = Training(mlp(), scaler=scaler), Training(mlp("cuda"), scaler=scaler)
    here(*rows(4))
    there.state_dict()
    here(*rows(4))
    assert scaler.get_scale() == 4


@pytest.mark.parametrize(
    "change", [lambda x: x.register_step_post_hook(print), lambda x: setattr(x, "step", print)], ids=["hook", "patch"]
)
def test_what_is_added_to_an_optimizers_step_is_refused_and_not_passed_over(change):
    graph = Training(model := mlp(), optimizer := optim.SGD(model.parameters()))
    graph(*rows(4))
    change(optimizer)
    with pytest.raises(TypeError, match="a step of its own, or hooks"):
        graph(*rows(4))


def test_adam_without_bias_correction_equals_eager():
    ours, theirs = mlp(), mlp()
    graph = Training(ours, optim.Adam(ours.parameters(), do_bias_correction=False), fusion=False)
    step = eager(theirs, optim.Adam(theirs.parameters(), do_bias_correction=False))
    for seed in range(3):
        graph(*rows(4, seed=seed)), step(*rows(4, seed=seed))
    assert weights(ours) == weights(theirs)


def test_a_batch_that_overflows_leaves_the_running_statistics_usable(plain):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(plain)
    graph, (x, y) = half_precision(model, scaler=GradScaler(8.0)), rows(4, plain)
    graph(x * 1e6, y)
    assert graph.step_was_skipped and (model[1].running_mean.tolist(), model[1].running_var.tolist()) == (
        [0] * 8,
        [1] * 8,
    )


def test_a_weight_that_is_used_many_times_gets_the_gradient_of_eager_autocast():
    ours, theirs = (nn.Sequential(*[mlp()] * 4) for _ in range(2))
    half_precision(ours, fusion=False)(*rows(4))
    with flow.autocast("cpu", flow.float16):
        eager(theirs)(*rows(4))
    assert weights(ours) == weights(theirs)
