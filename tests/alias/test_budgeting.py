"""The runner's line about the budget, and its dry run."""

import re
import subprocess
import sys

import pytest

TRAINING = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())
def step():
    model(torch.ones(4, 256)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def run(tmp_path):
    def run(options, program):
        command = [sys.executable, "-m", "minitensor", *options.split(), "-c", TRAINING + program]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_one_line_gives_the_cost_and_the_status_is_the_programs(run):
    done = run("--budget 2MB", "step(); step(); raise SystemExit(7)")
    ((peak, written),) = re.findall(
        r"minitensor: peak (\S+) MiB of a budget of 2.0+ MiB, floor .*; (\S+) MiB written, .* extra time\n", done.stderr
    )
    assert (done.returncode, 1 < float(peak) <= 2, float(written) > 4) == (7, True, True)


@pytest.mark.slow
def test_the_floor_that_a_dry_run_gives_is_the_least_budget_that_works(run):
    refused = run("--budget 512KB --dry-run", "while True: step()")
    floor = int(re.search(r"taken 3 steps: does not fit in 512.* \((\d+) bytes\)", refused.stderr)[1])
    real = [run(f"--budget {size}B", "step(); step()").returncode for size in (floor, floor - 1)]
    assert (refused.returncode, real) == (1, [0, 1])


def test_a_dry_run_leaves_files_as_they_were(run, tmp_path):
    for name in ("log", "notes", "best"):
        (tmp_path / name).write_text(name)
    before = contents(tmp_path)
    program = """
import atexit, os, pathlib
atexit.register(open, "at exit", "w")
os.makedirs("runs/partial")
pathlib.Path("runs/partial/settings").write_text("new")
os.rename("runs/partial", "runs/whole")
print("lost", file=open("log", "w"), flush=True)
print("more", file=open("notes", "a"), flush=True)
assert open("notes").read() == "notesmore\\n"
try:
    while True:
        print(step())
finally:
    os.replace("log", "best")
"""
    done = run("--budget 2MB --dry-run", program)
    assert (done.returncode, done.stdout, contents(tmp_path)) == (0, "", before)
    assert re.fullmatch(r"\nminitensor: dry run, until it had taken 3 steps: fits in 2.*\n", done.stderr)


def test_a_dry_run_that_is_killed_leaves_files_as_they_were(run, tmp_path):
    for name in ("log", "forked"):
        (tmp_path / name).write_text(name)
    before = contents(tmp_path)
    program = """
import os, signal
if not os.fork():
    open("forked", "w")
    os._exit(0)
os.wait()
os.mkdir("runs")
print("lost", file=open("log", "w"), flush=True)
os.setpgid(0, 0)
os.killpg(0, signal.SIGKILL)
"""
    assert (run("--dry-run", program).returncode, contents(tmp_path)) == (-9, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "words"),
    [
        ("os.remove('best', dir_fd=os.open('.', os.O_RDONLY))", "would replace or remove"),
        ("os.mkdir('a'); fd = os.open('.', 0); os.chdir('a'); os.open('best', os.O_TRUNC | 1, dir_fd=fd)", "by dir_fd"),
        ("os.open('best', os.O_TRUNC); os.open('new', os.O_CREAT)", "the program ended"),
        ("os.link('best', 'copy'); open('copy', 'w')", "would link to"),
        ("os.symlink('best', 'link'); os.truncate('link', 0)", "the program ended"),
        ("os.system('rm best')", "would start a shell"),
        ("subprocess.run(['rm', 'best'])", "would start rm"),
        ("multiprocessing.get_context('spawn').Pool(1).apply(os.remove, ['best'])", "another Python"),
    ],
    ids=["dir_fd", "open at", "read only", "link", "symlink", "system", "rm", "spawn"],
)
def test_a_dry_run_keeps_a_file_from_harm(run, tmp_path, program, words):
    (tmp_path / "best").write_text("best")
    before = contents(tmp_path)
    done = run("--dry-run", f"import multiprocessing, os, subprocess; {program}")
    assert (words in done.stderr, contents(tmp_path)) == (True, before), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "status", "words"),
    [
        ("step()", 0, "until the program ended: fits"),
        ("while True: model(torch.ones(1, 256))", 0, "no backward pass: fits"),
        ("step(); torch.save(model.state_dict(), 'w')", 0, "a file that is saved: fits"),
        ("import safetensors.torch as s; step(); s.save_model(model, 'w')", 0, "a file that is saved: fits"),
        ("torch.ones(3).nonzero(); step()", 2, "nonzero or unique gives: cannot tell"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-c', 'open(\"w\", \"w\")'])", 2, "another Python"),
        ("open('w', 'w'); 1 / torch.ones(1).item()", 2, "ZeroDivisionError"),
    ],
    ids=["ends", "infers", "saves", "safetensors", "values", "child", "fails"],
)
def test_a_dry_run_says_how_far_it_got(run, tmp_path, program, status, words):
    done = run("--budget 2MB --dry-run", program)
    assert (done.returncode, words in done.stderr, contents(tmp_path)) == (status, True, {}), done.stderr
