"""A compiled call within ordinary autograd."""

import gc
import warnings
import weakref

import pytest

import minitensor as flow
from minitensor import nn
from minitensor.autograd import Function, grad
from minitensor.autograd.graph import saved_tensors_hooks
from minitensor.base import mode
from minitensor.graph.compiled import running
from minitensor.graph.compiled.cutting import Halves
from minitensor.graph.compiled.structure import describe_call
from minitensor.graph.compiled.tracing import trace
from minitensor.utils.checkpoint import checkpoint
from tests.compile.support import (
    Calling,
    check_as_eager,
    check_program,
    is_compiled,
    mlp,
    noisy,
    plans_of,
    rows,
    trained,
    whole,
)
from tests.support import bits


def test_training_has_eager_modes_bits_draws_and_statistics():
    def step(model):
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        optimizer.zero_grad()
        found = trained(model)
        optimizer.step()
        return found

    assert [plan.hits for plan in plans_of(check_as_eager(noisy(), step, calls=3))] == [2]


def test_a_call_is_one_node_and_dispatches_no_op():
    compiled, x, seen = whole(mlp()), rows(), []
    with mode.using(observer=lambda op, *_: seen.append(op.name)):
        y = compiled(x)
    assert is_compiled(y) and not seen and len(y.grad_fn.next_functions) == 4


def test_two_calls_before_one_backward():
    def use(model):
        x = rows().requires_grad_()
        (y := model(model(x)) + model(rows(seed=1).requires_grad_())).sum().backward()
        return [y, x.grad]

    check_as_eager(noisy(), use)


def test_a_second_pass_needs_retain_graph():
    def use(model):
        loss = model(rows()).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return [loss]

    check_as_eager(noisy(), use)


def test_outputs_with_no_history_in_common_can_have_a_pass_each():
    def use(model):
        for y in model(rows()):
            y.square().sum().backward()
        return []

    check_as_eager(Calling(lambda self, x: (self.first(x), self.second(x))), use)


@pytest.mark.parametrize("used", [[0], [1], [2], [0, 1], [0, 1, 2]])
def test_an_unused_output_gives_no_gradient_and_no_nan(used):
    def forward(self, x):
        hidden = self.first(x)
        return hidden, (self.second(hidden) * 0).sqrt() if 1 not in used else self.second(hidden), hidden[:2] * 2

    def use(model):
        outputs = model(rows())
        sum(outputs[place].square().sum() for place in used).backward()
        return outputs

    check_as_eager(Calling(forward), use)


class AddsALoss(Function):
    """Its backward is not linear."""

    @staticmethod
    def forward(ctx, x, loss):
        return x

    @staticmethod
    def backward(ctx, g):
        return g, flow.ones(())


@pytest.mark.parametrize("used", [0, 1])
def test_a_function_of_the_users_runs_only_for_its_own_outputs(used):
    def forward(self, x):
        hidden = self.first(x)
        return hidden * 2, AddsALoss.apply(hidden * 3, self.second(hidden).sum())

    check_as_eager(Calling(forward), lambda model: model(rows())[used].sum().backward() or [])


def test_only_the_gradients_that_are_asked_for():
    check_as_eager(mlp(), lambda model: grad(model(x := rows().requires_grad_()).square().sum(), [x, model[2].bias]))


def penalty(model):
    x = rows().requires_grad_()
    (slope,) = grad(model(model(x)).square().sum(), x, create_graph=True)
    model.eval()  # between forward and the rest
    slope.square().sum().backward()
    model.train()
    return [slope, x.grad, *(p.grad for p in model.parameters())]


def test_create_graph():
    found = []
    for model in (noisy(), whole(noisy())):
        flow.manual_seed(1)
        found.append([*penalty(model), *model.buffers(), flow.get_rng_state()])
    flow.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_create_graph_runs_the_function_in_the_state_that_it_first_had():
    def forward(self, x):
        self.calls.append("a call") if not self.calls else None
        return (x * self.scale).square()

    model, x = Calling(forward), rows().requires_grad_()
    model.scale, model.calls = 2.0, []
    y = whole(model)(x)
    model.scale = 3.0
    (slope,) = grad(y.sum(), x, create_graph=True)
    assert bits([slope]) == bits([8 * x]) and slope.requires_grad and (model.scale, model.calls) == (3.0, ["a call"])


def test_create_graph_after_a_write_to_an_input():
    x = rows().requires_grad_()
    (slope,) = grad(whole(lambda x: x.mul_(2).square())(x + 0).sum(), x, create_graph=True)
    assert bits([slope, *grad(slope.sum(), x)]) == bits([8 * x, flow.full_like(x, 8)])


def test_create_graph_refuses_state_that_has_been_overwritten():
    def forward(x):
        y = x * (count + 1)
        count.add_(1)
        return y

    count, x = flow.zeros(()), rows().requires_grad_()
    with pytest.raises(RuntimeError, match="has to run the function again"):
        grad(whole(forward)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("transform", [flow.func.grad, flow.func.jacrev, flow.func.hessian, flow.func.vmap])
def test_function_transforms(transform):
    def function(x):
        return (x * x * x).sum()

    flow.testing.assert_close(transform(whole(function))(rows()[0]), transform(function)(rows()[0]))


def test_gradients_that_the_function_takes_itself():
    def forward(self, x):
        return grad(self.first(x).square().sum(), x, create_graph=True)[0]

    check_as_eager(Calling(forward), trained)


def test_hooks_outside_run_once_with_the_whole_gradient():
    def use(model):
        x, seen = rows().requires_grad_(), []
        with model[0].weight.register_hook(seen.append), x.register_hook(seen.append):
            y = model(x)
            y.register_hook(lambda g: g * 2)
            (y.sum() + x.sum()).backward()
        assert len(seen) == 2
        return sorted(seen, key=len)

    check_as_eager(mlp(), use)


def test_hooks_inside_that_only_compute_are_traced():
    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(lambda g: g * 3)
        view = self.second(hidden).view(-1)
        view.register_hook(lambda g: g * 5)
        return view

    model = Calling(forward)
    model.first.register_forward_hook(lambda module, args, output: output + 1)
    model.second.register_full_backward_hook(lambda module, given, taken: (given[0] * 2,))
    check_as_eager(model, trained)


@pytest.mark.parametrize("is_used_outside", [False, True])
def test_an_output_that_leads_to_another_can_be_watched(is_used_outside):
    def use(model):
        hidden, y = model(rows())
        hidden.register_hook(lambda g: seen.append(g) or g.clamp(-0.5, 0.5))
        hidden.retain_grad()
        (y.sum() * 20 + hidden.sum() if is_used_outside else y.sum()).backward()
        return [seen.pop(), hidden.grad, *(x.grad for x in model.parameters())]

    def forward(self, x):
        return (hidden := self.first(x)), self.second(hidden)

    seen = []
    flow.testing.assert_close(use(whole(Calling(forward))), use(Calling(forward)))
    assert not seen


def test_saved_tensor_hooks_get_what_backward_reads_and_may_lay_it_out_anew():
    def use(model):
        packed.clear()
        with saved_tensors_hooks(lambda x: packed.append(x.shape) or x.t().contiguous(), lambda x: x.t()):
            y = model(rows())
        y.square().sum().backward()
        return [x.grad for x in model.parameters()]

    packed = []
    flow.testing.assert_close(use(mlp()), use(whole(mlp())))
    assert packed == [(4, 8), (4, 8)]  # the ReLU's result, and the input


@pytest.mark.parametrize("changed", ["input", "weight", "output"])
def test_a_write_to_what_backward_needs_is_an_error(changed):
    model, x = nn.Sequential(mlp(), nn.ReLU()), rows()
    y = whole(model)(x)
    with flow.no_grad():
        {"input": x, "weight": model[0][2].weight, "output": y}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_checkpoint_outside():
    def use(model):
        x = rows().requires_grad_()
        y = checkpoint(lambda x: model(x * 2), x)
        assert is_compiled(y) == hasattr(model, "_orig_mod")
        y.square().sum().backward()
        return [y, x.grad]

    check_as_eager(noisy(), use)


def test_a_checkpoints_second_run_goes_the_way_of_its_first():
    def use(model):
        ys = [checkpoint(model, rows(count)) for count in (4, 5, 5, 5)]  # the second is eager, and the third is traced
        sum(y.square().sum() for y in ys).backward()
        return ys

    assert len(plans_of(check_as_eager(noisy(), use, calls=1))) == 2


def test_a_checkpoint_inside_saves_only_its_input():
    model, packed = Calling(lambda self, x: checkpoint(self.first, x)), []
    model.first = noisy()
    compiled = check_as_eager(model, trained)
    with saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
        compiled(x := rows().requires_grad_())
    assert len(packed) == 1 and packed[0] is x


def test_autocast():
    def use(model):
        with flow.autocast("cpu", flow.bfloat16):
            y = model(rows())
        y.float().sum().backward()
        return [y, model(rows())]

    check_as_eager(mlp(), use)


def test_inference_folds_weights_and_sees_them_change():
    def forward(self, x):
        return x @ (self.first[0].weight * 2)

    def use(model):
        with flow.inference_mode():
            y = model(rows())
        model.first[0].weight.data.add_(1)
        assert not y.requires_grad
        return [y]

    assert len(plans_of(check_as_eager(Calling(forward), use))[0].program.prologue) == 1


def test_freezing_and_thawing_keep_a_plan_each():
    model = mlp()
    compiled = whole(model)
    for step in range(40):
        model.zero_grad()
        model[0].requires_grad_(is_thawed := step % 2 == 0)
        trained(compiled)
        assert (model[0].weight.grad is not None) == is_thawed
    assert len(plans_of(compiled)) == 2 and all(plan.hits for plan in plans_of(compiled))


def test_a_captured_tensor_with_a_history():
    x = rows().requires_grad_()
    doubled = x * 2
    whole(lambda y: (y * doubled).sum())(x).backward()
    assert bits([x.grad]) == bits([4 * x])


def test_a_call_and_its_backward_leave_no_memory_and_no_cycle():
    compiled = whole(noisy())
    trained(compiled)
    gc.collect()
    gc.disable()
    try:
        before = flow.cpu.memory_allocated()
        x = rows()
        alive, loss = weakref.ref(x._storage), compiled(x).sum()
        del x
        loss.backward()
        assert alive() is None
        del loss
        assert flow.cpu.memory_allocated() == before
    finally:
        gc.enable()


@pytest.mark.slow
def test_images_keep_their_private_order():
    def use(model):
        x = flow.randn(2, 3, 16, 16, requires_grad=True)
        y = model(nn.functional.max_pool2d(x, 2))
        y.flatten(1).square().sum().backward()
        return [y, x.grad]

    check_as_eager(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1), nn.ReLU()), use)


def test_a_gpu(cuda):
    check_as_eager(nn.Sequential(nn.ReLU(), nn.Dropout(0.5), nn.PReLU()).to("cuda"), trained)


def test_backward_frees_activations_as_it_goes(monkeypatch):
    def peak(least):
        monkeypatch.setattr(running, "_LEAST_FREED", least)
        model = whole(wide())
        loss = model(flow.ones(256, 256)).sum()
        flow.cpu.reset_peak_memory_stats()
        before = flow.cpu.memory_allocated()
        loss.backward()
        return flow.cpu.max_memory_allocated() - before, bits(x.grad for x in model.parameters())

    (at_once, expected), (in_stages, found) = peak(1 << 40), peak(1)
    assert in_stages <= at_once - 4 * 256 * 256 * 4 and found == expected  # four of the six weights' gradients


def wide():
    flow.manual_seed(0)
    layers = (layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.1)))
    return nn.Sequential(*layers)


def test_a_budget_holds_and_changes_no_bit(no_budget):
    def outcome():
        model = whole(wide())
        x = flow.randn(512, 256)
        flow.cpu.reset_peak_memory_stats()
        y = model(x)
        assert is_compiled(y)
        y.sum().backward()
        with flow.no_grad():
            results = [y, model(x), *(p.grad for p in model.parameters())]
        return flow.cpu.max_memory_allocated() - others, bits(results)

    gc.collect()
    others, budget = flow.cpu.memory_allocated(), 3 << 20
    peak, expected = outcome()
    gc.collect()
    flow.remat.set_budget(budget, devices=["cpu"])
    least, found = outcome()
    assert least <= budget < peak / 2 and found == expected


def test_a_budget_that_fits_each_op_but_not_a_fused_one(no_budget):
    compiled, size = whole(lambda a, b, c, d: (a * b + c) * d), 1 << 18
    flow.remat.set_budget(13 * size, devices=["cpu"])
    y = compiled(*(flow.full((size,), value) for value in (1.0, 2.0, 3.0, 4.0)))
    assert y.min().item() == y.max().item() == 20 and len(plans_of(compiled)[0].program.nodes) == 1


@pytest.mark.parametrize("used", [1, 2, 3])
def test_a_gpus_passes_take_each_half(cuda, used):
    """Each pass is verified, and nothing runs."""
    images = nn.Sequential(nn.Conv2d(8, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 1)).cuda()
    encoder, x = (
        nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).cuda(),
        flow.empty(64, 8, 18, 18, device="cuda"),
    )

    def function(x, labels):
        logits = encoder(images(x).flatten(2).mT).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels), logits

    with flow.autocast("cuda"):
        call = describe_call((x, flow.empty(64 * 256, dtype=flow.int64, device="cuda")), {}, ())
        traced, _ = trace(function, *call, {})
    halves = Halves(traced)
    backward, places = halves.backward(used, [True] * len(traced.backward.sources))
    assert len(places) == len([*images.parameters(), *encoder.parameters()])
    assert all("bundle" in {node.op.name for node in half.nodes} for half in (halves.forward, backward))


@pytest.mark.parametrize("written", ["input", "buffer", "output"])
def test_a_write_to_what_only_a_recomputation_would_read(written):
    def program(wrap):
        def function(x, shift):
            return first(x) + second(x + shift + buffer + (output := shift * 2)), output

        first, second, buffer, shift = nn.Linear(128, 4), nn.Linear(128, 4), flow.ones(1), flow.ones(1)
        y, output = wrap(function)(flow.randn(256, 128), shift)
        {"input": shift, "buffer": buffer, "output": output}[written].add_(1)
        return grad(y.mean(), second.weight)

    check_program(program)


@pytest.mark.parametrize("in_forward", [False, True])
def test_a_checkpoint_with_detect_anomaly_around_only_one_of_its_runs(in_forward):
    def program(wrap):
        model, x = wrap(mlp()), rows().requires_grad_()
        with warnings.catch_warnings(action="ignore"), flow.autograd.set_detect_anomaly(in_forward):
            loss = checkpoint(model, x).square().sum()
            with flow.autograd.set_detect_anomaly(not in_forward):
                return grad(loss, x)

    check_program(program)


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "LBFGS"])
def test_optimizers(name):
    def use(model):
        def closure():
            optimizer.zero_grad()
            (loss := model(rows()).square().mean()).backward()
            return loss

        optimizer = getattr(flow.optim, name)(model.parameters(), lr=0.1)
        return [optimizer.step(closure) for _ in range(3)]

    check_program(lambda wrap: use(wrap(mlp())))


def test_a_scaler_skips_the_same_steps():
    def program(wrap):
        model, scaler = wrap(mlp()), flow.GradScaler("cpu", init_scale=2.0**16)
        optimizer = flow.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(8):
            optimizer.zero_grad()
            with flow.autocast("cpu", flow.float16):
                scaler.scale(model(rows()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 2**8 < scaler.get_scale() < 2**16
        return [flow.tensor(scaler.get_scale()), model[2].bias]

    check_program(program)


def test_an_output_with_a_hook_inside_and_one_outside():
    def forward(self, x):
        (y := self.first(x)).register_hook(lambda g: g * 4)
        return y

    def program(wrap):
        y = wrap(model := Calling(forward))(rows())
        y.register_hook(lambda g: g.clamp(-0.5, 0.5))
        y.retain_grad()
        y.sum().backward()
        return y.grad, model.first[0].weight.grad

    check_program(program)


def test_a_checkpoint_that_is_given_the_modules_own_tensor():
    def program(wrap):
        model, x = Calling(lambda self, x, extra: self.second(self.first(x) + extra)), rows().requires_grad_()
        model.positions = nn.Buffer(flow.ones(8))
        return grad(checkpoint(wrap(model), x, model.positions).square().sum(), x)

    check_program(program)
