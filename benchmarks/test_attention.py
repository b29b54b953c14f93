import pytest

from benchmarks.attending import DECODED_LAYERS, DECODED_TOKENS
from benchmarks.targets import at_least

# Each is its kind of mask, then the batch, the heads, their length and their width, and then the target.
SHAPES = {
    **{
        f"causal, {length}": ("causal", max(1024 // length, 1), 12, length, 64, 1.3)
        for length in (256, 512, 1024, 2048, 4096)
    },
    "ViT": ("plain", 8, 12, 197, 64, 1),
    "BERT": ("padding", 8, 12, 128, 64, 1),
    "Swin": ("bias", 256, 3, 49, 32, 1),
}
_LONGEST_FOR_MATH = 1024  # that backend holds all the weights, several times over
_TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


@pytest.mark.parametrize("dtype", _TOLERANCES)
@pytest.mark.parametrize("name", SHAPES)
def test_attention(name, dtype, rivals, race, report):
    (*shape, target), (ours, theirs), seconds = SHAPES[name], rivals, {}
    for backend in ["FLASH_ATTENTION", "MATH"][: 1 + (shape[3] <= _LONGEST_FOR_MATH)]:
        theirs.set_up("attending.both_ways", backend, dtype, *shape)
        seconds[backend] = min(theirs.step(2)[0])
    for rival in rivals:
        rival.set_up("attending.both_ways", fastest := min(seconds, key=seconds.get), dtype, *shape)
        rival.step()
    our_time, their_time = race(rivals, rounds=3, steps=max(2048 // shape[3], 1), summary=min)
    assert ours.result == pytest.approx(theirs.result, _TOLERANCES[dtype])
    row = {"Work": name, "Shape": shape[1:], "dtype": dtype, "minitensor": f"{1e3 * our_time:.1f}"}
    row |= {"PyTorch": f"{1e3 * their_time:.1f}", "Its fastest": fastest, "Target": f"{target}x"}
    report("Attention, forward and backward, in ms", row | {"Ratio": at_least(their_time / our_time, target)})


@pytest.mark.parametrize("dtype", _TOLERANCES)
@pytest.mark.parametrize("shape", [(9, 3, 16, 64), (9, 3, 2048, 64), (12, 12, 512, 64)], ids=str)
def test_one_query(shape, dtype, rivals, race, report):
    for rival in rivals:
        rival.set_up("attending.decoding", dtype, *shape)
        rival.step()
    ours, theirs = (1e6 * x / (DECODED_TOKENS * DECODED_LAYERS) for x in race(rivals, rounds=3, summary=min))
    assert rivals[0].result == pytest.approx(rivals[1].result, _TOLERANCES[dtype])
    row = {"Heads": f"{shape[0]} on {shape[1]}", "Keys at first": shape[2], "dtype": dtype}
    row |= {"minitensor": f"{ours:.1f}", "PyTorch": f"{theirs:.1f}", "Ratio": at_least(theirs / ours, 1)}
    report(f"One query's attention, with a new length every {DECODED_LAYERS} calls, in us", row)
