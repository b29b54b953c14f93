"""Running a program under `python -m minitensor`, with the photograph and the models that such programs use."""

import importlib.util
import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


def needs(*packages):
    """A mark that skips without them. It imports none, as timm's import would ask for the real torchvision."""
    return pytest.mark.skipif(not all(map(importlib.util.find_spec, packages)), reason=f"needs {', '.join(packages)}")


def photograph():
    """A portrait of Grace Hopper, in uniform."""
    return Path(pytest.importorskip("matplotlib").get_data_path(), "sample_data", "grace_hopper.jpg")


def fetch(repository):
    """Download a model, or skip the test."""
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(repository, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error}")


def results_of(source, folder, *arguments):
    """What a program leaves in its variable `results`. It runs in `folder`, with `sys` imported."""
    ending = "\nimport pathlib, pickle\npathlib.Path('results').write_bytes(pickle.dumps(results))\n"
    (folder / "program.py").write_text(f"import sys\n{textwrap.dedent(source)}{ending}")
    command = [sys.executable, "-m", "minitensor", "program.py", *map(str, arguments)]
    # A pipeline takes any GPU that it finds, and the emulated one would need many minutes.
    environment = {name: value for name, value in os.environ.items() if name != "MINITENSOR_CUDA"}
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    return pickle.loads((folder / "results").read_bytes())
