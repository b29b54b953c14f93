"""Single ops beside PyTorch's, on the same random data, each side as a CUDA graph."""

import contextlib
import functools
import math
import warnings
from typing import NamedTuple

import minitensor as flow
from benchmarks.gpu import launches, timing
from benchmarks.gpu.peer import ATTENTION_BACKENDS, Peer
from benchmarks.targets import at_least, at_most
from minitensor.ops.nn.quantized import quantize, quantized_linear

# Of the results' norm: both sides round each result once, and attention also rounds its weights.
_TOLERANCES = {"float64": 1e-6, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}

# Rows, inputs and outputs. The last is the head's again, with the vocabulary padded as a user of PyTorch would pad it.
GPT2_LINEARS = [(16384, 768, 2304), (16384, 768, 768), (16384, 768, 3072), (16384, 3072, 768), (1024, 768, 50257)]
GPT2_LINEARS += [(1024, 768, 50304)]
# The batch, the heads of the query and of the keys, the keys, and their width.
DECODING_SHAPES = [(1, 9, 3, 512, 64), (1, 32, 8, 4096, 128), (1, 32, 8, 32768, 128), (32, 32, 8, 2048, 128)]
# Inputs and outputs: two of SmolLM2-135M's layers, and three of a Llama of 8B.
DECODING_LINEARS = [(576, 3072), (1536, 576), (4096, 4096), (4096, 14336), (14336, 4096)]
ROLES = {
    "forward": lambda api, x, weight, dy: api.nn.functional.linear(x, weight),
    "input gradient": lambda api, x, weight, dy: dy @ weight,
    "weight gradient": lambda api, x, weight, dy: dy.t() @ x,
}

# Each with how many tensors of the shape it reads and writes.
STREAMING = {
    "a + b": (3, lambda api, a, b: a + b),
    "relu(a)": (2, lambda api, a, b: a.relu()),
    "exp(a)": (2, lambda api, a, b: a.exp()),
    "gelu(a), by tanh": (2, lambda api, a, b: api.nn.functional.gelu(a, approximate="tanh")),
    "a.sum()": (1, lambda api, a, b: a.sum()),
    "a.sum(0)": (1, lambda api, a, b: a.sum(0)),
    "a.sum(1)": (1, lambda api, a, b: a.sum(1)),
    "a.amax(1)": (1, lambda api, a, b: a.amax(1)),
}


class _Timing(NamedTuple):
    ours: float
    theirs: float
    form: str  # PyTorch's fastest
    others: list[float]
    cells: dict  # what every row ends with


def _inputs(trial, dtype, *shapes):
    """Sets of random tensors, enough of them to pass the L2 cache."""
    dtype = getattr(flow, dtype)
    copies = timing.copies_past_the_cache(trial, sum(map(math.prod, shapes)) * dtype.itemsize)
    return [[flow.randn(shape, device="cuda").to(dtype) for shape in shapes] for _ in range(copies)]


def _on_each(function, api, sets):
    return [function(api, *tensors) for tensors in sets]


def _compare(trial, peer, function, sets, *others, forms=("",), is_random=False):
    """Time `function(api, *tensors)` in both frameworks, and other works in turn. `forms` are attention's backends."""
    on_ours = functools.partial(_on_each, function, flow, sets)
    kernels, ours = launches.kernels_of(on_ours), timing.captured(on_ours, len(sets))
    if not peer:
        return _Timing(1, 1, "", [1] * len(others), {})
    on_theirs = functools.partial(_on_each, function, peer.torch, [[peer.view(x) for x in each] for each in sets])
    theirs = {}
    for form in forms:
        with peer.attention_backends(form) if form else contextlib.nullcontext():
            try:
                expected = on_theirs()[0]
                theirs[form] = peer.captured(on_theirs, len(sets))
            except RuntimeError as error:
                if not form:
                    raise
                warnings.warn(f"PyTorch refuses {form}: {error}", stacklevel=1)
    error = 0.0
    if not is_random:
        actual = ours.enqueue()[0]
        error = max(map(peer.error, *((x if isinstance(x, tuple) else (x,)) for x in (actual, expected))))
    our_seconds, *seconds = timing.race(trial, ours, *theirs.values(), *others)
    fastest, form = min(zip(seconds, theirs, strict=False))
    agrees = error <= _TOLERANCES[sets[0][0].dtype.name]
    cells = {"Difference": "" if is_random else f"{error:.0e}{'' if agrees else ' WRONG'}", "Kernels": kernels}
    return _Timing(our_seconds, fastest, form, seconds[len(theirs) :], cells)


def _case(body):
    """A case that has a peer wherever there are values, and that fails at its end if any result was wrong."""

    @functools.wraps(body)
    def case(trial, *arguments):
        peer, wrong = trial.has_values and Peer(trial), []
        trial.take_turn()
        for title, row in body(trial, peer, *arguments):
            trial.report(title, row)
            wrong += [row] * row.get("Difference", "").endswith("WRONG")
        assert not wrong, f"the frameworks disagree: {wrong}"

    return case


def _copies(peer, sets):
    """The ceiling is the faster of these: our kernel, and the driver's copy, which PyTorch uses."""
    works = [timing.captured(lambda: [a.clone() for a, *_ in sets], len(sets))]
    if peer:
        theirs = [peer.view(a) for a, *_ in sets]
        works.append(peer.captured(lambda: [a.clone() for a in theirs], len(sets)))
    return works


@_case
def ceilings(trial, peer):
    count, side = trial.size((1 << 28, 8192), (1024, 64))
    sets, ((a, b), *_) = _inputs(trial, "float32", (count,)), _inputs(trial, "bfloat16", (side, side), (side, side))
    copy = min(timing.race(trial, *_copies(peer, sets)))
    yield "Ceilings", {"Work": "A copy, read and written", "Rate": f"{8e-9 * count / copy:.0f} GB/s"}
    if peer:
        a, b = peer.view(a), peer.view(b)
        a @ b
        (seconds,) = timing.race(trial, peer.captured(lambda: a @ b))
        work = f"cuBLAS under PyTorch {peer.torch.__version__}, bfloat16, side {side}"
        yield "Ceilings", {"Work": work, "Rate": f"{2e-12 * side**3 / seconds:.0f} TFLOP/s"}


def _product_row(label, operations, times):
    rates = {"minitensor": round(operations / times.ours / 1e12), "cuBLAS": round(operations / times.theirs / 1e12)}
    ratio = {"Our us": round(times.ours * 1e6, 1), "Ratio": at_least(times.theirs / times.ours, 0.85)}
    return "Half-precision GEMM, TFLOP/s (0.85x)", {"Product": label} | rates | ratio | times.cells


@_case
def square_products(trial, peer):
    side = trial.size(8192, 128)
    for dtype in ("bfloat16", "float16"):
        times = _compare(trial, peer, lambda api, a, b: a @ b, _inputs(trial, dtype, (side, side), (side, side)))
        yield _product_row(f"{dtype}, side {side}", 2 * side**3, times)


@_case
def gpt2_products(trial, peer):
    for rows, inputs, outputs in trial.size(GPT2_LINEARS, [(128, 128, 384)]):
        sets = _inputs(trial, "bfloat16", (rows, inputs), (outputs, inputs), (rows, outputs))
        for role, function in ROLES.items():
            label = f"{rows} rows, {inputs} to {outputs}, {role}"
            yield _product_row(label, 2 * rows * inputs * outputs, _compare(trial, peer, function, sets))


def _linear(api, weight, x):
    return api.nn.functional.linear(x, weight)


def _with_codes(pairs, features):
    return [quantized_linear(x, codes, None, features) for x, codes in pairs]


@_case
def few_rows(trial, peer):
    for inputs, outputs in trial.size(DECODING_LINEARS, [(64, 32)]):
        for rows in trial.size((1, 8), (1,)):
            sets = _inputs(trial, "bfloat16", (outputs, inputs), (rows, inputs))
            works, sizes = [], {}
            for bits in (8, 4):  # smaller weights need more copies to pass the cache
                sizes[bits] = (codes := quantize(sets[0][0], bits)).nbytes
                pairs = [(sets[0][1], codes.clone()) for _ in range(timing.copies_past_the_cache(trial, codes.nbytes))]
                works.append(timing.captured(functools.partial(_with_codes, pairs, (outputs, inputs)), len(pairs)))
            times, size = _compare(trial, peer, _linear, sets, *works, *_copies(peer, sets)), sets[0][0].nbytes
            row = {"Product": f"{rows} rows, {inputs} to {outputs}", "Copy": round(2e-9 * size / min(times.others[2:]))}
            row |= {"bfloat16": round(1e-9 * size / times.ours), "cuBLAS": round(1e-9 * size / times.theirs)}
            row |= {f"{bits} bits": round(1e-9 * sizes[bits] / x) for bits, x in zip(sizes, times.others, strict=False)}
            row |= {"Ratio": at_least(times.theirs / times.ours, 0.85)}
            yield "Decoding, GB/s of weights (0.85x of cuBLAS)", row | times.cells


def _attend(api, q, k, v, dy, *, dropout, goes_back):
    with api.set_grad_enabled(goes_back):
        out = api.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    return (out.detach(), *api.autograd.grad(out, (q, k, v), dy)) if goes_back else out


@_case
def attention(trial, peer, dropout):
    batch, heads, length, width = shape = trial.size((16, 12, 1024, 64), (2, 2, 64, 64))
    sets = [[*(x.requires_grad_() for x in qkv), dy] for *qkv, dy in _inputs(trial, "bfloat16", *[shape] * 4)]
    for passes, products in (("forward", 2), ("forward and backward", 7)):  # as FlashAttention counts them
        function = functools.partial(_attend, dropout=dropout, goes_back=passes != "forward")
        times = _compare(trial, peer, function, sets, forms=ATTENTION_BACKENDS, is_random=bool(dropout))
        ratio, operations = times.theirs / times.ours, products * batch * heads * length**2 * width
        row = {"Passes": passes, "Dropout": dropout, "minitensor": round(times.ours * 1e6)}
        row |= {"Our TFLOP/s": round(operations / times.ours / 1e12), "PyTorch": round(times.theirs * 1e6)}
        has_target = passes != "forward" and not dropout
        row |= {"Its fastest": times.form, "Ratio": at_least(ratio, 0.9) if has_target else f"{ratio:.2f}x"}
        yield f"Causal attention, bfloat16, {list(shape)}, us (0.9x)", row | times.cells


@_case
def one_query(trial, peer):
    def attend(api, q, k, v):
        return api.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    for batch, heads, key_heads, keys, width in trial.size(DECODING_SHAPES, [(1, 4, 2, 64, 64)]):
        cache = batch, key_heads, keys, width
        sets = _inputs(trial, "bfloat16", (batch, heads, 1, width), cache, cache)
        times = _compare(trial, peer, attend, sets, forms=ATTENTION_BACKENDS)
        row = {"Heads": heads, "Keys and values": list(cache), "minitensor": round(times.ours * 1e6, 1)}
        row |= {"Our GB/s": round(4e-9 * math.prod(cache) / times.ours), "PyTorch": round(times.theirs * 1e6, 1)}
        row |= {"Its fastest": times.form, "Ratio": at_least(times.theirs / times.ours, 1)}
        yield "One query's attention, bfloat16, us (1.0x)", row | times.cells


def _head_loss(api, x, weight, labels, *, fuses=True):
    """PyTorch's fused call, given no options, is its two ops one after the other."""
    functional = api.nn.functional
    with api.enable_grad():
        if fuses:
            loss = functional.linear_cross_entropy(x, weight, labels)
        else:
            loss = functional.cross_entropy(functional.linear(x, weight), labels)
    return loss.detach(), *api.autograd.grad(loss, (x, weight))


@_case
def fused_loss(trial, peer):
    for tokens, width, classes in trial.size([(2048, 768, 50_000), (16384, 768, 50_257)], [(400, 64, 1400)]):
        (x, weight), *_ = _inputs(trial, "bfloat16", (tokens, width), (classes, width))
        inputs = [x.requires_grad_(), (weight / 50).requires_grad_(), flow.randint(classes, (tokens,), device="cuda")]
        unfused = timing.captured(functools.partial(_head_loss, flow, *inputs, fuses=False))
        times = _compare(trial, peer, _head_loss, [inputs], unfused)
        row = {"Tokens": tokens, "Classes": classes, "Fused": round(times.ours * 1e6)}
        row |= {"Unfused": round(times.others[0] * 1e6), "PyTorch": round(times.theirs * 1e6)}
        row |= {"Ratio": at_most(times.ours / times.others[0], 1.15)}
        yield "The fused loss, forward and backward, bfloat16, us (1.15x of unfused)", row | times.cells


@_case
def streaming(trial, peer, dtype):
    shape = trial.size((16384, 8192), (32, 64))
    sets = _inputs(trial, dtype, shape, shape)
    gigabytes, copies = math.prod(shape) * sets[0][0].element_size() / 1e9, _copies(peer, sets)
    for label, (tensors, function) in trial.size(STREAMING, {name: STREAMING[name] for name in ["a + b"]}).items():
        times = _compare(trial, peer, function, sets, *copies)
        ours, theirs = (tensors * gigabytes / seconds for seconds in (times.ours, times.theirs))
        copy = 2 * gigabytes / min(times.others)
        row = {"Op": f"`{label}`", "dtype": dtype, "minitensor": round(ours), "PyTorch": round(theirs)}
        row |= {"Copy": round(copy), "Ratio": at_least(ours / copy, 0.85)}
        yield "Pointwise ops and reductions, GB/s (0.85x of a copy)", row | times.cells
