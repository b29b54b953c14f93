import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("hugging_face.py")


@pytest.fixture
def hugging_face(tmp_path):
    """Runs programs of `hugging_face.py` in one new process, and gives their results by name.

    `side` names their folder. All but "theirs" run under the alias, with the given options.
    """
    for library in ("torch", "transformers", "peft"):
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"{library} is not installed")

    def run(side, *names, options=(), python=sys.executable, env=os.environ, gpu=False):
        runner = [] if side == "theirs" else ["-m", "minitensor", *options]
        if side == "theirs":
            env = env | {"USE_HUB_KERNELS": "NO"}  # or it would fetch some
        if not gpu:
            env = env | {"MINITENSOR_CUDA": "", "CUDA_VISIBLE_DEVICES": ""}
        command = [python, *runner, PROGRAMS, tmp_path / side, *names]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=1500)
        assert done.returncode == 0, done.stderr
        return {name: json.loads((tmp_path / side / name / "results.json").read_text()) for name in names}

    return run
