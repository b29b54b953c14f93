"""Scripts with the calls of PyTorch's ImageNet example and of nanoGPT train, save and resume, on one rank or two."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import minitensor as flow
from tests.distributed.ranks import bare, launcher, run_ranks

PROGRAMS = Path(__file__).parent / "programs"
ALONE = [sys.executable]
NO_GPU = {"MINITENSOR_CUDA": None, "CUDA_VISIBLE_DEVICES": ""}


def run(command, program, *arguments):
    return run_ranks(None, program, *arguments, command=command, env=NO_GPU, timeout=300)


def write_colours(folder):
    """Sixteen images to train on and five to hold out, in two classes that are easy to tell apart."""
    image, random = pytest.importorskip("PIL.Image"), np.random.default_rng(0)
    for part, count in {"train": 16, "val": 5}.items():
        for index in range(count):
            (place := folder / part / str(index % 2)).mkdir(parents=True, exist_ok=True)
            pixels = random.integers(0, 80, (40, 48, 3)) + np.roll([170, 0, 0], index % 2)
            image.fromarray(pixels.astype(np.uint8)).save(place / f"{index}.jpg")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [(ALONE, []), (launcher(2), []), (ALONE, ["--spawn", 2])],
    ids=["one rank", "two ranks", "spawned"],
)
def test_the_classifier(command, flags, tmp_path):
    write_colours(tmp_path)
    arguments = PROGRAMS / "classifier.py", tmp_path / "checkpoint", "--data", tmp_path, *flags, "--epochs"
    first, second = (run(command, *arguments, epochs).splitlines() for epochs in (1, 3))
    epochs, rates, losses, _, counts = np.array([line.split()[1::2] for line in first + second], float).T
    assert (len(first), epochs.tolist(), rates.tolist()) == (1, [0, 1, 2], [0.003, 0.0015, 0.0015])
    assert losses[0] > losses[1] > losses[2] and counts.tolist() == [5] * 3
    assert "module.fc.weight" in flow.load(tmp_path / "checkpoint")["model"]
    (tmp_path / "checkpoint").unlink()


def check_language_model(command, program, folder):
    """Its text counts round and round, which takes some steps to learn."""
    (np.arange(500, dtype=np.uint16) % 16).tofile(folder / "tokens.bin")
    first, second = (run(command, program, folder, last_step) for last_step in (10, 30))
    before, after = (dict(re.findall(r"step (\d+) loss (\S+)", output)) for output in (first, second))
    assert (list(before), list(after)) == (["0", "10"], ["10", "20", "30"])
    assert float(before["0"]) > 2.5 and float(after["10"]) == pytest.approx(float(before["10"]), rel=0.2)
    assert float(after["30"]) < 0.2 and second.endswith("sample 0 1 2 3 4 5 6 7 8 9\n")


@pytest.mark.parametrize("command", [ALONE, bare(2)], ids=["one rank", "two ranks"])
@pytest.mark.slow
def test_the_language_model(command, tmp_path):
    check_language_model(command, PROGRAMS / "language_model.py", tmp_path)
