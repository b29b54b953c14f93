"""transformers and safetensors under the runner's budget, with a small Llama that PyTorch stores in bfloat16."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FINETUNE = Path(__file__).parents[2] / "examples" / "finetune.py"
MIB = 1 << 20
BUDGET = 4 * MIB  # the weights take 15 MiB in float32
UNDER_BUDGET = "--budget", f"{BUDGET}B"


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.delenv("MINITENSOR_CUDA", raising=False)  # or Trainer takes the emulated GPU


def run(*words):
    done = subprocess.run([sys.executable, "-m", "minitensor", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def in_pytorch(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("llama")
    letters = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(letters, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=True, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    (folder / "text").write_text(Path(__file__).read_text()[:2000])
    return folder


def finetune(model, output, *options):
    return FINETUNE, "--model", model, "--text", model / "text", "--length", 32, "--output", output, *options


@pytest.mark.parametrize("kind", ["full", pytest.param("lora", marks=pytest.mark.slow)])
def test_training_gives_the_same_bits_under_a_budget_and_after_a_resume(model, tmp_path, kind):
    options = "--steps", 4, *["--lora"] * (kind == "lora")
    plain, tight, resumed = (tmp_path / name for name in ("plain", "tight", "resumed"))
    run(*finetune(model, plain, *options))
    done = run(*UNDER_BUDGET, *finetune(model, tight, *options, "--save-steps", 2))
    run(*UNDER_BUDGET, *finetune(model, resumed, *options, "--resume", tight / "checkpoint-2"))
    weights = [next(folder.glob("*.safetensors")).read_bytes() for folder in (plain, tight, resumed)]
    assert len(set(weights)) == 1
    assert weights[0] != next((tight / "checkpoint-2").glob("*.safetensors")).read_bytes()
    assert 3 < float(re.search(r"minitensor: peak (\S+) MiB of a budget", done.stderr)[1]) <= BUDGET / MIB

    assert torch.load(tight / "checkpoint-2" / "optimizer.pt", weights_only=True)["state"][0]["step"] == 2
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(model).encode((model / "text").read_text()[:64])])
    before, after = (in_pytorch(x, dtype=torch.float32)(tokens, labels=tokens).loss for x in (model, resumed))
    assert after < before


LOADING = """
import json, shutil, sys, torch
from minitensor import remat
from transformers import AutoModelForCausalLM

folder, dtype = shutil.copytree(*sys.argv[1:3]), getattr(torch, sys.argv[3])
model, other = (AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for _ in range(2))
loaded, tokens = remat.stats(), torch.arange(8)[None]
with torch.no_grad():
    logits = model(tokens).logits
    used = remat.stats()
    model.model.norm.weight.mul_(2)
    model.save_pretrained(folder)
    assert torch.equal(other(tokens).logits, logits) and torch.equal(model(tokens).logits, 2 * logits)
assert model.lm_head.weight is model.model.embed_tokens.weight
print(json.dumps([loaded.bytes_read, used.bytes_read, used.bytes_written, remat.stats().peak, logits.tolist()]))
"""


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_weights_stay_in_their_file_which_may_then_be_saved_over(model, tmp_path, dtype):
    budget = 2 * MIB
    done = run("--budget", f"{budget}B", "-c", LOADING, model, folder := tmp_path / "copy", dtype)
    read_to_load, read_to_run, written, peak, logits = json.loads(done.stdout)
    assert (read_to_load, read_to_run > 3 * budget, written < budget // 8, peak <= budget) == (0, True, True, True)
    saved = in_pytorch(folder)
    assert saved.dtype is getattr(torch, dtype)
    tolerance = 1e-5 if dtype == "float32" else 3e-2
    expected = saved(torch.arange(8)[None]).logits.float() / 2
    torch.testing.assert_close(torch.tensor(logits), expected, atol=tolerance, rtol=0)


def test_a_dry_run_ends_the_trainer_and_writes_nothing(model, tmp_path):
    done = run(*UNDER_BUDGET, "--dry-run", *finetune(model, tmp_path / "output", "--steps", 10**6))
    assert "minitensor: dry run, until it had taken 3 steps: fits in 4" in done.stderr
    assert not list(tmp_path.iterdir())


SAFETENSORS = """
import sys, torch
from safetensors import safe_open
from safetensors.torch import load, load_file, save, save_file

theirs, ours = sys.argv[1:]
read = [load_file(theirs), load_file(theirs, backend="pread"), load(open(theirs, "rb").read())]
assert len({save(tensors) for tensors in read}) == 1
with safe_open(theirs, "pt") as file:
    assert torch.equal(file.get_slice("float32")[1:, ::2], read[0]["float32"][1:, ::2])
save_file(read[0], ours)
try:
    save({"a": read[0]["float32"], "b": read[0]["float32"][1]})
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize("options", [(), ("--budget", "128KB")], ids=["plain", "budget"])
def test_safetensors_reads_and_writes_what_it_does_under_pytorch(tmp_path, options):
    from safetensors.torch import save_file

    names = "bool", "uint8", "uint16", "int64", "float8_e4m3fn", "float16", "bfloat16", "float32", "complex64"
    tensors = {name: (9 * torch.rand(3, 1001)).to(getattr(torch, name)) for name in names}
    save_file(tensors | {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 3)}, theirs := tmp_path / "theirs")
    assert "share memory" in run(*options, "-c", SAFETENSORS, theirs, ours := tmp_path / "ours").stdout
    assert ours.read_bytes() == theirs.read_bytes()
