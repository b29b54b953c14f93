import dataclasses
import gc
import json

import pytest

import minitensor as flow
from examples import gpt2 as example
from tests.support import assert_close, bits

pytest.importorskip("tokenizers")

WORDS = ["one", "two", "three", "four", "five", "six", "?", "end"]
CONFIG = example.Config(n_layer=2, n_head=2, n_embd=16, n_positions=24, vocab_size=len(WORDS))
TEXT = "one two three\nfour five six\n" * 20


@pytest.fixture
def source(tmp_path, no_budget, request):
    """A small checkpoint as distilgpt2's is laid out: with a prefix, a stored mask and transposed weights."""
    model = example.GPT2(config := getattr(request, "param", CONFIG))
    weights = example.transposed_where_linear(model.state_dict()) | {"h.0.attn.bias": flow.ones(1, 1, 24, 24)}
    (folder := tmp_path / "source").mkdir()
    flow.save({f"transformer.{name}": x.contiguous() for name, x in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
    words = {"type": "WordLevel", "vocab": {word: place for place, word in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "text").write_text(TEXT)
    return folder


def run(source, *arguments):
    example.main(["--model", str(source), "--device", "cpu", "--prompt", "one", "--tokens", "8", *map(str, arguments)])


def test_the_cache_gives_the_logits_of_the_whole_sequence(plain):
    model, tokens, caches = example.GPT2(CONFIG).eval().to(plain), flow.randint(8, (2, 6)).to(plain), [[], []]
    steps = [model(tokens[:, :4], caches), model(tokens[:, 4:5], caches), model(tokens[:, 5:], caches)]
    assert_close(flow.cat(steps, dim=1), model(tokens), 1e-4, 1e-5)


@pytest.mark.parametrize("flags", [[], ["--graph", "--amp"]])
def test_it_learns_a_text_and_saves_what_it_learned(flags, source, tmp_path, capsys):
    training = "--train", tmp_path / "text", "--steps", 150, "--lr", 0.02, "--length", 12, "--save", tmp_path / "mine"
    run(source, *training, "--temperature", 0, *flags)
    run(tmp_path / "mine", "--top-k", 1)
    assert capsys.readouterr().out.splitlines() == ["one two three four five six one two three"] * 2


def test_a_budget_and_a_graph_change_no_bit(source, tmp_path):
    results = []
    for flags in ([], ["--budget", "1600KB"], ["--graph"], ["--graph", "--budget", "1600KB"]):
        run(source, "--train", tmp_path / "text", "--steps", 3, "--batch-size", 32, "--save", tmp_path / "out", *flags)
        results.append(bits(flow.load(tmp_path / "out" / "model.safetensors").values()))
    assert results == [results[0]] * 4 and flow.remat.stats().replays


@pytest.mark.parametrize("flags", [[], ["--graph"]])
@pytest.mark.parametrize("source", [dataclasses.replace(CONFIG, n_layer=6, n_embd=64)], indirect=True)
def test_a_budget_may_be_less_than_the_weights(flags, source, tmp_path, capsys):
    results, common = [], ("--train", tmp_path / "text", "--steps", 2, "--batch-size", 1, "--save", tmp_path / "out")
    for budget in ([], ["--budget", "auto"], ["--budget", "500KB"]):
        gc.collect()  # the last run's model, which its Graph's class holds
        flow.remat.reset_stats()
        run(source, *common, *flags, *budget)
        results.append((capsys.readouterr().out, (tmp_path / "out" / "model.safetensors").read_bytes()))
    assert results == [results[0]] * 3 and 0 < flow.remat.stats().peak <= 500 << 10 < len(results[0][1]) / 2


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_text_as_people_save_it(encoding, ending, tmp_path):
    (tmp_path / "text").write_bytes(f"café{ending}two".encode(encoding))
    assert example.read_text(tmp_path / "text") == "café\ntwo"


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("café".encode("cp1252"), [], "not UTF-8 at byte 3"),
        ("one".encode("utf-16-le"), [], "zero bytes"),
        (b"one", [], "too little text"),
        (TEXT.encode(), ["--tokens", 24], "add up to 24 at most"),
        (TEXT.encode(), ["--budget", "much"], "is not a size"),
    ],
)
def test_bad_input_is_one_clear_line(data, flags, message, source, tmp_path):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(source, "--train", tmp_path / "text", *flags)
