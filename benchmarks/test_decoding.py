"""SmolLM2-135M-Instruct: the time for a token, what quantising costs in loss, and LoRA on top of it."""

import copy

import pytest

import minitensor as flow
from benchmarks import decoding, llama_cpp
from benchmarks.decoding import PROMPT, TOKENS
from benchmarks.sides import Side
from benchmarks.table import paired_ratio
from benchmarks.targets import at_least, at_most

pytest.importorskip("peft")

ALIASED = ["-m", "minitensor", "-m", "benchmarks.sides", "minitensor"]
KINDS = {8: "Q8_0", 4: "Q4_0"}  # llama.cpp's of the same widths
PASSAGE = 257


@pytest.fixture(scope="module")
def prompt():
    return decoding.passages(1, PROMPT)[0]


@pytest.fixture
def rounds(pytestconfig):
    return 3 if pytestconfig.getoption("quick") else 7


@pytest.fixture(scope="module")
def gguf_files(tmp_path_factory):
    if reason := llama_cpp.absence():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("gguf")
    llama_cpp.write(decoding.chat_model(), folder / "floats")
    for kind in (*KINDS.values(), "Q4_K_M"):
        llama_cpp.quantize(folder / "floats", folder / kind, kind)
    (folder / "floats").unlink()
    return folder


@pytest.fixture(scope="module")
def aliased():
    with Side("minitensor", command=ALIASED) as first, Side("minitensor", command=ALIASED) as second:
        yield first, second


def warmed(side, *work, steps=1):
    side.set_up(f"decoding.{work[0]}", *work[1:])
    side.step(steps)
    return side


@pytest.fixture(scope="module")
def readers():
    """Two ways to read a large matrix."""
    with Side("minitensor") as summing, Side("minitensor") as multiplying:
        yield warmed(summing, "reading", "sum"), warmed(multiplying, "reading", "product")


def label(dtype, bits):
    return f"{bits} bits" if bits else dtype


def generate_row(work, against, seconds, rounds, target):
    ratio, spread = paired_ratio(*reversed(rounds))
    row = {"Weights": work, "ms a token": f"{1e3 * seconds[0] / TOKENS:.1f}"}
    row |= {"Against": f"{against}, {1e3 * seconds[1] / TOKENS:.1f}", "Speed": f"{at_least(ratio, target)} ({target})"}
    return f"Unmodified generate: {TOKENS} tokens after {PROMPT}", row | {"Spread": f"{spread:.2f}"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_generate(dtype, aliased, prompt, rounds, race, report):
    with Side("tuned", USE_HUB_KERNELS="NO") as theirs:
        sides = [warmed(side, "generate", dtype, None, prompt) for side in (aliased[0], theirs)]
        report(*generate_row(dtype, "tuned PyTorch", race(sides, rounds), race.rounds, 1.2))
    assert dtype == "bfloat16" or sides[0].result == sides[1].result


@pytest.mark.parametrize("bits", KINDS)
def test_generate_quantized(bits, aliased, prompt, rounds, race, report):
    sides = [warmed(side, "generate", "float32", x, prompt) for side, x in zip(aliased, (bits, None), strict=True)]
    report(*generate_row(f"{bits} bits", "our float32", race(sides, rounds), race.rounds, 1.15))


@pytest.mark.parametrize(("dtype", "bits"), [("float32", None), ("bfloat16", None), ("float32", 8), ("float32", 4)])
def test_chat_against_the_read_rate(dtype, bits, readers, prompt, rounds, race, report):
    """The rate is that of the faster reader, in the same rounds."""
    with Side("minitensor") as ours:
        sampling = min(warmed(ours, "sampling").step(50)[0])
        token, *reads = race([warmed(ours, "chatting", dtype, bits, prompt), *readers], rounds, steps=TOKENS // 2)
    rate, machine, target = ours.result / token, readers[0].result / min(reads), 50 if bits == 4 else 70
    row = {"Weights": label(dtype, bits), "MB": round(ours.result / 1e6), "ms a token": f"{1e3 * token:.2f}"}
    row |= {"GB/s": f"{rate / 1e9:.1f}", "The machine's": f"{machine / 1e9:.1f}"}
    row |= {"Share": f"{at_least(100 * rate / machine, target, '%')} ({target})"}
    report("examples/chat.py", row | {"Sampling": f"{at_most(100 * sampling / token, 5, '%')} (5)"})


@pytest.mark.parametrize("bits", KINDS)
def test_chat_against_llama_cpp(bits, gguf_files, prompt, report):
    """Each side's best run. Ours also samples."""
    theirs = llama_cpp.seconds_a_token(gguf_files / KINDS[bits], PROMPT, TOKENS, flow.get_num_threads())
    with Side("minitensor") as side:
        warmed(side, "chatting", "float32", bits, prompt, steps=TOKENS)
        ours = min(sum(side.step(TOKENS)[0]) for _ in range(llama_cpp.RUNS)) / TOKENS
    row = {
        "Weights": f"{bits} bits",
        "minitensor": f"{1e3 * ours:.2f}",
        "llama.cpp": f"{KINDS[bits]}, {1e3 * theirs:.2f}",
    }
    row |= {"Its build uses": llama_cpp.instructions(), "Speed": f"{at_least(theirs / ours, 0.8)} (0.8)"}
    report("examples/chat.py against llama.cpp, in ms a token", row)


@pytest.fixture(scope="module")
def damage(pytestconfig):
    """From a model, the rise in its loss over the floats', and the divergence of its predictions from theirs."""
    texts, places = flow.tensor(decoding.passages(4 if pytestconfig.getoption("quick") else 16, PASSAGE)), PASSAGE - 1

    def predictions(model):
        model.make_caches(places)
        return (model.lm_head(model(text[:-1], flow.arange(places), places)).log_softmax(1) for text in texts)

    exact = list(predictions(decoding.chat_model()))

    def measure(model):
        rise = divergence = 0
        for text, found, expected in zip(texts, predictions(model), exact, strict=True):
            rise += (expected - found).gather(1, text[1:, None]).mean().item()
            divergence += (expected.exp() * (expected - found)).sum(1).mean().item()
        return rise / len(texts), divergence / len(texts)

    return measure


def test_rise_in_loss(damage, request, report):
    """llama.cpp's weights run in our model as floats, so its own rounding of activations is not counted against it."""

    def add_row(name, model, most=None, size=None):
        (rise, divergence), size = damage(model), size or sum(x.nbytes for x in model.parameters())
        mark = "" if most is None else f" {'pass' if rise <= most else 'FAIL'} ({most:.3f})"
        row = {"Weights": name, "MB": round(size / 1e6), "Rise": f"{rise:.3f}{mark}", "KL": f"{divergence:.4f}"}
        report("Loss on Python's manual, in nats a token", row)
        return rise

    floats, rises = decoding.chat_model(), {}
    if not llama_cpp.absence():
        for path in sorted(request.getfixturevalue("gguf_files").iterdir()):
            size = llama_cpp.read_into(theirs := copy.deepcopy(floats), path)
            rises[path.name] = add_row(f"llama.cpp's {path.name}", theirs, size=size)
    for bits, most in (8, 0.02), (4, rises.get("Q4_0")):
        add_row(f"{bits} bits", flow.nn.utils.quantize_(copy.deepcopy(floats), bits), most)
    add_row("4 bits, calibrated on one question", decoding.chat_model(bits=4), rises.get("Q4_0"))


def test_lora(aliased, rounds, race, report):
    sides = [warmed(side, "lora", bits) for side, bits in zip(aliased, (4, None), strict=True)]
    first_loss = sides[0].result[0]
    ours, plain = race(sides, rounds)
    (cost, spread), ((loss, size), (_, float_size)) = paired_ratio(*race.rounds), (side.result for side in sides)
    row = {"Frozen MB": f"{size / 1e6:.0f} of {float_size / 1e6:.0f}", "Share": at_most(size / float_size, 1 / 3, "")}
    row |= {"Step": f"{ours:.2f} s", "In float32": f"{plain:.2f} s", "Time": f"{at_most(cost, 1.15)} (1.15)"}
    report(f"LoRA on 4-bit weights, {list(decoding.LORA_BATCH)} tokens", row | {"Spread": f"{spread:.2f}"})
    assert loss < first_loss
