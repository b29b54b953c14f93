"""Small models of every transformers type and timm family give PyTorch's outputs and gradients."""

import os
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support import ROOT

# PyTorch's results are slow to record, so they are kept. Delete them after a change to the recipes.
RECORDINGS = ROOT / "build" / "zoo" / "-".join(map(version, ("torch", "transformers", "timm")))
SHARDS = 8
# Between them, these need each of the larger things that the libraries ask for.
SHARE = {
    "text": "llama bert t5 mixtral qwen3_next llama4_text mamba2 tapas",
    "signals": "whisper wavlm fnet deformable_detr videomae swin",
}
TIMM_SHARE = "resnet efficientnet convnext vision_transformer volo"
KNOWN = {
    # It assigns to one place several times, and PyTorch gives gradients to the values that are overwritten.
    "transformers/lightglue",
    # Their queries are the top k of scores that are a rounding error apart.
    "transformers/rt_detr",
    "transformers/rt_detr_v2",
}


def python(*arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def verdicts(names, *options):
    """For those of which PyTorch can run a small model repeatably."""
    paths = [RECORDINGS / name for name in names]
    if new := [x for x in paths if not any(Path(f"{x}.{suffix}").exists() for suffix in ("json", "skipped"))]:
        python("-m", "tests.peers.zoo.recording", *new)
    recorded = [x for x in paths if Path(f"{x}.json").exists()]
    lines = python("-m", "minitensor", "-m", "tests.peers.zoo.models", *options, *recorded).splitlines()
    found = dict(line.split("\t", 1) for line in lines if line.partition("\t")[0] in names)
    assert len(found) == len(recorded)
    return found


@pytest.mark.parametrize(
    "names",
    [
        *(pytest.param([f"transformers/{x}" for x in names.split()], id=kind) for kind, names in SHARE.items()),
        pytest.param([f"timm/{x}" for x in TIMM_SHARE.split()], id="timm"),
    ],
)
def test_a_share(names):
    assert verdicts(names) == dict.fromkeys(names, "ok")


def test_a_share_compiles_whole():
    names = [*(f"transformers/{x}" for x in ("llama", "bert", "mixtral")), "timm/resnet", "timm/convnext"]
    assert verdicts(names, "--compiled") == dict.fromkeys(names, "ok, whole")


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--compiled",)], ids=["eager", "compiled"])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_all(shard, options):
    names = python("-c", "from tests.peers.zoo.recipes import all_names; print(*all_names())").split()[shard::SHARDS]
    found = verdicts(names, *options)
    print(Counter(text.partition(":")[0] for text in found.values()))
    assert len(found) > len(names) / 2
    assert {name: text for name, text in found.items() if not text.startswith("ok") and name not in KNOWN} == {}
