"""The cases of `make gpu-check`, the most wanted first. Most time nothing, and so share the GPU."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import minitensor as flow
from benchmarks.gpu import launches, models, ops
from benchmarks.gpu.runner import Case
from benchmarks.test_convolution import SHAPES
from minitensor.cuda import checks, self_check
from minitensor.vm import runtime, verdicts
from minitensor_kernels.cuda.bindings import BindingsGpu

_REPEATS = 20
_TEST_SECONDS, _TEST_WORKERS = 380, 10
_ROOT = Path(__file__).parents[2]


def _verify(trial, family, check):
    (self_check.verify if trial.has_values else self_check.prebuild)(family, check)


def checks_itself(trial, family):
    """On a GPU, as it does for a user. That leaves the verdict in the cache."""
    if trial.on_gpu:
        objection = verdicts.objection_to(runtime.cuda.driver().gpu(0), 0, family)
        assert not objection, objection
    else:
        for check in checks.checks_of(family):
            _verify(trial, family, check)
    trial.report("Self-checks", {"Family": family, "Verdict": "passed"})


def _linears(trial):
    for shape in trial.size([*ops.GPT2_LINEARS, (8192, 8192, 8192)], [(128, 128, 384)]):
        yield checks.linear(flow.bfloat16, *shape)


def _convolutions(trial):
    for shape in trial.size(SHAPES, [(4, 64, 64, 3, 1)]):
        yield checks.convolution(flow.float16, trial.size(64, 4), *shape)


def _attentions(trial):
    yield checks.attention(flow.bfloat16, *trial.size((16, 12, 1024, 1024), (2, 2, 64, 64)), 64, True)
    for dtype, causal in trial.size([(flow.float16, False), (flow.bfloat16, True)], []):
        yield checks.attention(dtype, 4, 8, 2001, 2001, 128, causal)


def _chains(trial):
    yield checks.chain(*trial.size((4099, 12), (33, 2)))


def at_full_size(trial, family, checks_for):
    for check in checks_for(trial):
        _verify(trial, family, check)
        with self_check.trying(family):
            kernels, first = launches.kernels_of(check.work), check.work()
            repeats = [all(map(flow.equal, check.work(), first)) for _ in range(_REPEATS if trial.on_gpu else 1)]
        row = {"Family": family, "Work": check.title, "Same bits": f"{sum(repeats)} of {len(repeats)}"}
        trial.report("Equal to the proven kernels", row | {"Kernels": kernels})
        assert all(repeats) or not trial.has_values, f"{check.title} does not repeat its bits"


def _trained(trial, model, batch, choices, steps):
    """The losses and the weights."""
    flow.manual_seed(0)
    with verdicts.forcing(choices):
        training = model(trial, batch)
        graph = training.graph()
        with trial.turn():  # for its memory
            losses = [graph(*training.inputs).item() for _ in range(steps)]
            weights = [x.detach().cpu() for x in training.model.parameters()]
            del graph, training
            flow.cuda.empty_cache()
    return losses, weights


def trains(trial, model, batch):
    """One bit that differs in any kernel of any step shows in the weights."""
    steps = _REPEATS if trial.on_gpu else 2
    runs = [_trained(trial, model, batch, choices, steps) for choices in ("+all", "+all", "+all,-early_starts")]
    (losses, weights), proven = runs[0], _trained(trial, model, batch, "-all", min(steps, 3))[0]
    if trial.has_values:
        again, in_order = (all(map(flow.equal, weights, others)) for _, others in runs[1:])
        row = {"Model": model.__name__, "Same bits again": again, "Without early starts": in_order}
        row |= {"Loss": round(losses[len(proven) - 1], 4), "With the proven kernels": round(proven[-1], 4)}
        trial.report(f"{steps} steps in a Graph", row)
        assert again and in_order, "the weights differ from run to run"
        models.check_losses(losses[: len(proven)], proven)


def _output_of(command, seconds=None, **environment):
    """Its status too. An interrupt makes pytest tell what it has so far."""
    options = {"cwd": _ROOT, "env": os.environ | environment, "text": True, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            return process.communicate(timeout=seconds)[0], process.returncode
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            return process.communicate()[0], process.returncode


def tests(trial):
    """With the new kernels forced, so that a fallback hides nothing. On the emulator this prebuilds their kernels."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--benchmark-disable"]
    command += ["-m", "gpu and not slow", "--ignore=tests/peers", "--ignore=tests/distributed"]  # those need MPI
    parallel = ["--numprocesses=auto", f"--maxprocesses={_TEST_WORKERS}", "--dist=worksteal"]
    environment = {"MINITENSOR_TEST_GPU": "1" if trial.on_gpu else "", verdicts.VARIABLE: "+all"}
    command += trial.size(parallel, ["tests/cuda/test_transfer.py"])
    output, status = _output_of(command, _TEST_SECONDS if trial.on_gpu else None, **environment)
    trial.report("Tests", {"Outcome": output.strip().rpartition("\n")[2]})
    assert status == 0, output[-20_000:]


def sanitized(trial, tool):
    """Run the self-checks' work under compute-sanitizer, which some machines lack, and some sandboxes refuse."""
    program = trial.on_gpu and shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    output, status = "", 0
    if program:
        options = "--tool", tool, "--report-api-errors", "no", "--print-limit", "10", "--error-exitcode", "1"
        output, status = _output_of([program, *options, sys.executable, "-m", __name__])
    works = program and "Device not supported" not in output
    outcome = output.strip().rpartition("\n")[2] if works else "it cannot run here"
    trial.report("compute-sanitizer", {"Tool": tool, "Outcome": outcome})
    assert not (works and status), output[-10_000:]


def _work_for_the_sanitizer():
    BindingsGpu.wants_pooling = False  # so that an overrun leaves its allocation
    with verdicts.forcing("-all"):
        for family in verdicts.FAMILIES:
            for check in checks.checks_of(family):
                with self_check.trying(family):
                    check.work()
                flow.cuda.synchronize()


CASES = [
    *(Case(f"self-check-{family}", checks_itself, (family,), 200) for family in verdicts.FAMILIES),
    Case("linears", at_full_size, ("wgmma_products", _linears), 200),
    Case("convolutions", at_full_size, ("wgmma_products", _convolutions), 200),
    *(Case(family, at_full_size, (family, _attentions), 200) for family in ("fused_attention", "wgmma_attention")),
    Case("early_starts", at_full_size, ("early_starts", _chains), 200),
    *(Case(f"trains-{name}", trains, models.STEPS[name], 200) for name in ("resnet50-64", "gpt2")),
    Case("tests", tests, seconds=_TEST_SECONDS + 30),
    *(Case(f"sanitizer-{tool}", sanitized, (tool,), 150) for tool in ("memcheck", "racecheck")),
]

if __name__ == "__main__":
    _work_for_the_sanitizer()
