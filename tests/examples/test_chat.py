import dataclasses
import io
import itertools
import json

import pytest

import minitensor as flow
from examples import chat
from tests.support import assert_close

pytest.importorskip("tokenizers")

SPECIAL = ["<|im_start|>", "<|im_end|>"]
WORDS = [*SPECIAL, "?", *(f"w{number}" for number in range(61))]
CONFIG = chat.Config(len(WORDS), 64, 96, 2, 4, 2, tie_word_embeddings=True)


def random_model(config=CONFIG):
    model = chat.Llama(config).requires_grad_(False)
    for weight in model.layers.parameters():  # with weak layers, the likeliest token is always the last one again
        weight.mul_(6 if weight.ndim == 2 else 1)
    model.embed_tokens.weight[: len(SPECIAL)] = 0  # so that no answer ends early
    return model


@pytest.fixture
def source(tmp_path, no_budget):
    """A small checkpoint, laid out as a published one."""
    weights = {}
    for name, x in random_model().named_parameters():
        layer = name.split(".")[-2]
        sizes = {"qkv_proj": [64, 32, 32], "gate_up_proj": 96}.get(layer, len(x))
        for part, rows in zip(chat.JOINED.get(layer, [layer]), x.split(sizes), strict=True):
            weights["model." + name.replace(layer, part)] = rows.clone()
    flow.save(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(dataclasses.asdict(CONFIG)))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    added = [{"id": place, "content": word} | flags for place, word in enumerate(SPECIAL)]
    words = {"type": "WordLevel", "vocab": {word: place for place, word in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "added_tokens": added, "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def run(source, *arguments):
    chat.main(["--model", str(source), "--device", "cpu", "--tokens", "6", "--context", "64", *map(str, arguments)])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_one_trace_gives_the_tokens_of_the_whole_text(device, request, monkeypatch, capsys):
    if device == "cuda":
        request.getfixturevalue("cuda")
    monkeypatch.setattr(chat, "PROMPT_CHUNK", 3)
    model, prompt = random_model().to(device), [5, 9, 33, 4, 60, 7]
    (decoder := chat.Decoder(model, 16)).debug(0)  # which tells of each trace
    text = [*prompt, next(tokens := chat.generate(decoder, prompt))]
    assert capsys.readouterr().out
    text += tokens
    assert not capsys.readouterr().out
    assert len(text) == 17 and len(set(text[6:])) > 2
    logits = model.lm_head(model(flow.tensor(text[:-1], device=device), flow.arange(16, device=device), 16))
    assert logits.argmax(1)[5:].tolist() == text[6:]


@pytest.mark.slow
def test_a_later_turn_reads_only_its_own_tokens():
    decoder = chat.Decoder(random_model(), 32)
    text = [5, 9, 33, *itertools.islice(chat.generate(decoder, [5, 9, 33]), 4)]
    going_on = list(chat.generate(decoder, [*text, 8, 2], len(text) - 1))
    assert going_on == list(chat.generate(decoder, [*text, 8, 2]))


@pytest.mark.slow
def test_sampling_keeps_to_top_k_and_top_p():
    logits = flow.tensor([0.1, 0.4, 0.05, 0.25, 0.2]).log()
    for top_k, top_p, expected in [(9, 1, [2, 8, 1, 5, 4]), (2, 1, [0, 8, 0, 5, 0]), (9, 0.7, [0, 8, 0, 5, 4])]:
        counts = flow.cat([chat.sample(logits, 1, top_k, top_p) for _ in range(1000)]).bincount(minlength=5)
        assert (counts > 0).tolist() == [share > 0 for share in expected]
        assert_close(counts / 1000, [share / sum(expected) for share in expected], 0, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--bits", 8], ["--bits", 4, "--dtype", "bfloat16"]], ids=str)
def test_a_budget_changes_no_word(flags, source, capsys, monkeypatch):
    answers = []
    for budget in ([], ["--budget", "220KB"]):
        monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\nw3\n"))
        run(source, "--temperature", 1, *flags, *budget)
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] and answers[0].count("\n") == 2 and "w" in answers[0]
    assert 0 < flow.remat.stats().peak <= 220 << 10


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"model_type": "gpt2"}, [], "not a plain Llama: its model_type is 'gpt2'"),
        ({"num_hidden_layers": 3}, [], "no weight for layers.2"),
        ({}, ["--context", 8], r"tokens, and --context is 8"),
        ({}, ["--budget", "much"], "is not a size"),
    ],
)
def test_bad_input_is_one_clear_line(settings, flags, message, source):
    (source / "config.json").write_text(json.dumps(dataclasses.asdict(CONFIG) | settings))
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run(source, "w1", *flags)


def test_a_missing_file_or_setting_is_one_clear_line(source):
    (source / "config.json").write_text("{}")
    with pytest.raises(SystemExit, match=r"^error: .*has no vocab_size"):
        run(source, "w1")
    (source / "tokenizer.json").unlink()
    with pytest.raises(SystemExit, match=r"^error: .*has no tokenizer\.json"):
        run(source, "w1")
