"""Optimizer updates, and the ops that clip, unscale and pack gradients."""

import numpy as np

import minitensor as flow
from minitensor.ops.optim import clearing, grad_scaling, packing
from tests.ops.table.row import FLOATS, NONZERO, POSITIVE, Input, Refusal, Row, X, always, ones, same, tensor

LR, EPS, STEPS_TAKEN = 0.1, 0.01, 2
SMALL = Input(low=-0.4, high=0.4)  # its square stays below POSITIVE


def row(name, call, reference, inputs, result=same, **fields):
    return Row(name, call, reference, inputs, FLOATS, result, differentiable=False, peer=False, **fields)


def update(name, kind, formula, state, **options):
    """`formula(parameter, direction, *state)` gives the new parameter and state."""

    def call(_, parameter, gradient, *values):
        parameter, values = parameter.clone(), [x.clone() for x in values]
        optimizer = kind([parameter], LR, **options)
        group = optimizer.param_groups[0]
        given = dict(zip(state, values, strict=True), step=tensor(float(STEPS_TAKEN)))
        optimizer.state[parameter] = (
            optimizer._new_state(group, parameter) if kind is flow.optim.NAdam else {}
        ) | given
        optimizer._update(group, [parameter], [gradient], optimizer._rates(group))
        return parameter, *values

    def reference(parameter, gradient, *values):
        decay = 0 if kind is flow.optim.AdamW else options.get("weight_decay", 0)
        return formula(parameter, (-gradient if options.get("maximize") else gradient) + decay * parameter, *values)

    return row(name, call, reference, (X, X, *state.values()), lambda t: (t,) * (1 + len(state)), zero_dim=True)


def sgd(name, momentum=0.0, dampening=0.0, nesterov=False, **options):
    def formula(p, g, v=0):
        v = momentum * v + (1 - dampening) * g
        return (p - LR * (g + momentum * v if nesterov else v), v)[: 1 + bool(momentum)]

    state = {"momentum_buffer": X} if momentum else {}
    return update(
        name, flow.optim.SGD, formula, state, momentum=momentum, dampening=dampening, nesterov=nesterov, **options
    )


def adam(p, g, m, v, *largest):
    m, v, step = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, STEPS_TAKEN + 1
    squares = [v, *(np.maximum(v, x) for x in largest)]
    return p - LR * m / (1 - 0.9**step) / (np.sqrt(squares[-1] / (1 - 0.999**step)) + EPS), m, *squares


def adamax(p, g, m, u):
    m, u = 0.9 * m + 0.1 * g, np.maximum(0.999 * u, abs(g) + EPS)
    return p - LR * m / (1 - 0.9 ** (STEPS_TAKEN + 1)) / u, m, u


def radam(p, g, m, v):
    """In the first five steps, which are not adaptive."""
    _, m, v = adam(p, g, m, v)
    return p - LR * m / (1 - 0.9 ** (STEPS_TAKEN + 1)), m, v


def nadam(p, g, m, v):
    """With no decay the momentum stays at half of the first beta, here 0.25, whose products float32 holds exactly."""
    m, v = 0.5 * m + 0.5 * g, 0.999 * v + 0.001 * g**2
    ahead = g + 0.25 / (1 - 0.25**2) * m
    return p - LR * ahead / (np.sqrt(v / (1 - 0.999 ** (STEPS_TAKEN + 1))) + EPS), m, v


def rmsprop(p, g, v, mean, velocity):
    v, mean = 0.99 * v + 0.01 * g**2, 0.99 * mean + 0.01 * g
    velocity = 0.5 * velocity + g / (np.sqrt(v - mean**2) + EPS)
    return p - LR * velocity, v, mean, velocity


def adagrad(p, g, total):
    return p - LR / (1 + STEPS_TAKEN * 0.3) * g / (np.sqrt(total + g**2) + EPS), total + g**2


def adadelta(p, g, v, u):
    v = 0.9 * v + 0.1 * g**2
    delta = g * np.sqrt((u + EPS) / (v + EPS))
    return p - LR * delta, v, 0.9 * u + 0.1 * delta**2


def each(name, value, formula):
    def call(_, *tensors):
        copies = [x.clone() for x in tensors]
        getattr(grad_scaling, name)(copies, value)
        return copies

    return row(name, call, lambda *arrays: [*map(formula, arrays)], (X, Input((7,))), lambda t: (t, t), zero_dim=True)


def zeroed(_, *tensors):
    holders = [x.detach() for x in tensors]
    for x in holders:
        x.grad = x.clone()
    clearing.clear_gradients(holders, set_to_none=False)
    return [x.grad for x in holders]


def norm(order):
    def reference(*arrays):
        return np.linalg.norm(np.concatenate([x.ravel() for x in arrays]), order)

    def call(_, *tensors):
        return flow.nn.utils.get_total_norm(tensors, order)

    name = "fold_all" if np.isinf(order) else "partial_sums"
    return row(f"{name} {order}", call, reference, (NONZERO, NONZERO._replace(shape=(7,))), zero_dim=True)


def advance(_, overflowed):
    scale, counter = tensor([8.0]), tensor([2])
    grad_scaling.advance_loss_scale_(scale, counter, overflowed, 2, 0.25, 3)
    return scale.long(), counter


def packed(_, *tensors):
    return packing.pack(tensors, flow.float64, 3)


def packed_arrays(*arrays):
    return np.concatenate([np.pad(x.ravel() / 3, (0, x.size % 2)) for x in arrays])


def swapped(_, first, second):
    flat = packing.pack([first, second], first.dtype)
    starts = packing.edges_in_pack([first.numel(), second.numel()], flat.itemsize)
    packing.unpack_(copies := [second.clone().zero_(), first.clone().zero_()], flat, starts[1::-1])
    return copies


PACKING = {"inputs": (Input((7,)), X), "differentiable": False, "zero_dim": True, "peer": False}
MOMENTS = {"exp_avg": X, "exp_avg_sq": POSITIVE}
ROWS = [
    sgd("sgd"),
    sgd("sgd decay", weight_decay=0.2, maximize=True),
    sgd("sgd momentum", momentum=0.9, dampening=0.3),
    sgd("sgd nesterov", momentum=0.9, weight_decay=0.2, nesterov=True),
    update("adam", flow.optim.Adam, adam, MOMENTS, eps=EPS, weight_decay=0.2),
    update(
        "adam decoupled-amsgrad",
        flow.optim.AdamW,
        lambda p, *others: adam(p * (1 - LR * 0.2), *others),
        MOMENTS | {"max_exp_avg_sq": POSITIVE},
        eps=EPS,
        weight_decay=0.2,
        amsgrad=True,
    ),
    update(
        "rmsprop",
        flow.optim.RMSprop,
        rmsprop,
        {"square_avg": POSITIVE, "grad_avg": SMALL, "momentum_buffer": X},
        eps=EPS,
        momentum=0.5,
        centered=True,
    ),
    update("adamax", flow.optim.Adamax, adamax, {"exp_avg": X, "exp_inf": POSITIVE}, eps=EPS),
    update("radam", flow.optim.RAdam, radam, MOMENTS, eps=EPS),
    update("nadam", flow.optim.NAdam, nadam, MOMENTS, betas=(0.5, 0.999), eps=EPS, momentum_decay=0),
    update("adagrad", flow.optim.Adagrad, adagrad, {"sum": POSITIVE}, eps=EPS, lr_decay=0.3),
    update("adadelta", flow.optim.Adadelta, adadelta, {"square_avg": POSITIVE, "acc_delta": POSITIVE}, eps=EPS),
    each("scale_each_", 0.3, lambda x: x * 0.3),
    each("clamp_each_", 1.5, lambda x: np.clip(x, -1.5, 1.5)),
    Row(
        "zero_each_",
        zeroed,
        lambda *arrays: [*map(np.zeros_like, arrays)],
        (X, Input((7,))),
        result=lambda t: (t, t),
        differentiable=False,
        peer=False,
    ),
    Row("pack", packed, packed_arrays, result=always("float64"), **PACKING),
    Row("unpack_", swapped, lambda *arrays: arrays[::-1], result=lambda t: (t, t), **PACKING),
    *map(norm, (2, 3, np.inf)),
    Row(
        "advance_loss_scale_",
        advance,
        lambda overflowed: ([2 if overflowed else 16], [0]),
        (Input((), dtype="bool"),),
        result=lambda t: ("int64", "int64"),
        peer=False,
    ),
]

REFUSALS = [
    Refusal(lambda f: grad_scaling.scale_each_([ones(3)], ones(3)), RuntimeError, r"scale_each_: .*0-dim.*\[3\]"),
]
