"""The same transformers, peft and accelerate programs, under the alias and under PyTorch."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT


def assert_alike(ours, theirs, tolerance=2e-5, path="results"):
    """Floats to a tolerance, and all else exactly."""
    assert type(ours) is type(theirs), path
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), path
        for key in theirs:
            assert_alike(ours[key], theirs[key], tolerance, f"{path}/{key}")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), path
        for one, other in zip(ours, theirs, strict=True):
            assert_alike(one, other, tolerance, path)
    else:
        assert ours == (pytest.approx(theirs, tolerance, tolerance) if isinstance(theirs, float) else theirs), path


def compare(hugging_face, *names):
    """Also, what the alias saved gives the same logits under PyTorch."""
    ours, theirs = hugging_face("ours", *names), hugging_face("theirs", *names, "reopen")
    reopened = theirs.pop("reopen")
    assert_alike(ours, theirs)
    assert_alike(reopened, {name: ours[name]["logits"] for name in names if "logits" in ours[name]})
    return ours


def test_trainer_with_lora(hugging_face):
    results = compare(hugging_face, "train_lora")["train_lora"]
    assert len(results["loss"]) == 6
    assert results["loss"][4] < results["loss"][0]  # the same batch, an epoch later


@pytest.mark.slow
def test_trainer_in_other_ways(hugging_face):
    ways = "full", "checkpointed", "lora_reentrant", "with_workers", "the_best", "adafactor"
    ours = compare(hugging_face, *(f"train_{way}" for way in ways))
    assert ours["train_full"] == ours["train_checkpointed"] == ours["train_with_workers"]


@pytest.mark.slow
def test_trainer_in_bfloat16(hugging_face):
    names = "train_bf16", "train_lora_bf16"
    ours, theirs = hugging_face("ours", *names, "train_full"), hugging_face("theirs", *names)
    assert ours["train_bf16"]["loss"] != ours["train_full"]["loss"]
    for name in names:
        for figure in ("loss", "eval_loss"):
            np.testing.assert_allclose(ours[name][figure], theirs[name][figure], rtol=5e-3)


@pytest.mark.slow
def test_trainer_on_a_gpu(hugging_face, cuda):
    assert_alike(hugging_face("ours", "train_briefly", gpu=True), hugging_face("theirs", "train_briefly"), 1e-4)


@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits_and_so_has_one_under_a_budget(hugging_face):
    names = "resume_full", "resume_lora", "resume_with_workers"
    plain = hugging_face("ours", *names)
    for results in plain.values():
        assert len(results["whole"]["loss"]) == 6
        assert results["resumed"] == results["whole"]
    assert hugging_face("budgeted", *names, options=["--budget", "300KB"]) == plain


@pytest.mark.slow
def test_loading_saving_and_adapters(hugging_face):
    ours = compare(hugging_face, "load", "adapt")
    assert (ours["load"]["tied"], ours["load"]["config"]) == (True, "bfloat16")
    assert ours["adapt"]["disabled"] == ours["load"]["logits"] != ours["adapt"]["logits"]


@pytest.mark.slow
def test_generation_pipelines_and_a_loop_of_accelerates(hugging_face):
    loop = compare(hugging_face, "generate", "text_pipelines", "accelerate_a_loop")["accelerate_a_loop"]
    assert loop["again"] == loop["second"] != loop["first"]


@pytest.mark.slow
def test_sampling_follows_the_model_and_the_seed(hugging_face):
    results = hugging_face("ours", "sample")["sample"]
    weights, firsts = np.exp(results["logits"]), np.ravel(results["firsts"])
    expected = len(firsts) * weights / weights.sum()
    chi_squared = ((np.bincount(firsts, minlength=len(weights)) - expected) ** 2 / expected).sum()
    assert chi_squared < 114  # with 63 degrees of freedom, one in 10,000 is greater
    first, again, other = results["texts"]
    assert first == again != other


@pytest.mark.slow
@pytest.mark.parametrize("name", ["published_text", "published_speech"])
def test_published_models(hugging_face, name):
    assert_alike(hugging_face("ours", name), hugging_face("theirs", name), 1e-3)


@pytest.mark.slow
def test_installed_from_a_wheel_and_from_git_with_no_pytorch(hugging_face, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # A repository of the working tree as it is, which a build may litter.
    source = tmp_path / "source"
    for name in call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for words in ("init", "add --all", "-c user.name=test -c user.email=test@example.com commit --message all"):
        call("git", *words.split(), cwd=source)

    call(sys.executable, "-m", "venv", "venv")
    pip, python = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/python"
    call(pip, "wheel", "--no-deps", source)
    (wheel,) = tmp_path.glob("minitensor-*.whl")
    (documented,) = re.findall(r"(?m)^pip (install --no-deps .*)", (ROOT / "docs/pytorch-programs.md").read_text())

    theirs = hugging_face("theirs", "train_lora")
    for side, requirement in ("wheel", f"{wheel}[hf]"), ("git", f"minitensor[hf] @ git+file://localhost{source}"):
        call(pip, "install", "--no-compile", requirement)
        call(pip, *shlex.split(documented), "--no-compile")
        assert call(python, "-c", "import importlib.util as x; print(x.find_spec('torch'))") == "None\n"
        found = call(python, "-m", "minitensor", "-c", "import timm, torch; print(torch.__file__)")
        assert found.startswith(str(tmp_path / "venv"))
        assert_alike(hugging_face(side, "train_lora", python=python, env=env), theirs)
        call(pip, "uninstall", "--yes", "minitensor")
