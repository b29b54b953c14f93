"""Products of few rows beside cuBLAS's, and the same with quantised weights."""

import functools

from benchmarks.gpu import timing
from benchmarks.gpu.ops import _case, _compare, _copies, _inputs
from benchmarks.targets import at_least
from minitensor.ops.nn.quantized import quantize, quantized_linear

# Inputs and outputs: two of SmolLM2-135M's layers, and three of a Llama of 8B.
LAYERS = [(576, 3072), (1536, 576), (4096, 4096), (4096, 14336), (14336, 4096)]


def _with_codes(pairs, features):
    return [quantized_linear(x, codes, None, features) for x, codes in pairs]


@_case
def products(trial, peer):
    for inputs, outputs in trial.size(LAYERS, [(64, 32)]):
        for rows in trial.size((1, 8), (1,)):
            sets = _inputs(trial, "bfloat16", (outputs, inputs), (rows, inputs))
            works, sizes = [], {}
            for bits in (8, 4):  # smaller weights need more copies to pass the cache
                sizes[bits] = (codes := quantize(sets[0][0], bits)).nbytes
                pairs = [(sets[0][1], codes.clone()) for _ in range(timing.copies_past_the_cache(trial, codes.nbytes))]
                works.append(timing.captured(functools.partial(_with_codes, pairs, (outputs, inputs)), len(pairs)))
            linear = lambda api, weight, x: api.nn.functional.linear(x, weight)  # noqa: E731
            times, size = _compare(trial, peer, linear, sets, *works, *_copies(peer, sets)), sets[0][0].nbytes
            row = {"Product": f"{rows} rows, {inputs} to {outputs}", "Copy": round(2e-9 * size / min(times.others[2:]))}
            row |= {"bfloat16": round(1e-9 * size / times.ours), "cuBLAS": round(1e-9 * size / times.theirs)}
            row |= {f"{bits} bits": round(1e-9 * sizes[bits] / x) for bits, x in zip(sizes, times.others, strict=False)}
            row |= {"Ratio": at_least(times.theirs / times.ours, 0.85)}
            yield "Decoding, GB/s of weights (0.85x of cuBLAS)", row | times.cells
