"""The kernels of both models' steps at full size, and what can be found out about them with no GPU."""

import contextlib
import importlib.metadata
import re
import subprocess
import tempfile
from collections import defaultdict
from unittest import mock

import minitensor as flow
from benchmarks.gpu import launches, models
from benchmarks.gpu.runner import Mode, Trial
from minitensor.vm import runtime
from minitensor.vm.device import DeviceExecutor
from minitensor_kernels.cuda import toolchain
from minitensor_kernels.cuda.emulator import EmulatedDriver

STEPS = "resnet50-64", "gpt2"


@contextlib.contextmanager
def _training(step, architecture, **options):
    driver = EmulatedDriver(capability=divmod(architecture, 10), total_memory=80 << 30, pooling=True, **options)
    driver.gpu(0).sample_blocks = 2
    with runtime.using_driver(driver):
        model, batch = models.STEPS[step]
        yield driver.gpu(0), model(Trial(Mode.PREBUILD), batch)


def launches_of(step, architecture):
    """One for each distinct kernel of the step's Graph."""
    with _training(step, architecture, run_kernels=False) as (_, training):
        return list({launch.grid.kernel: launch for launch in launches.compile_step(training)[1]}.values())


def profiles_of(step, architecture):
    """For each kernel, what sampled blocks of it did in the least of the calls that have it."""
    with _training(step, architecture) as (gpu, training):
        graph, each = launches.compile_step(training)
        least = {x.grid.kernel: x.call for x in sorted(each, key=lambda x: x.call.operations, reverse=True)}
        chosen, gpu.profile = {call.launch for call in least.values()}, []

        def run_once(call, launch, kind, module):
            if call.launch in chosen:
                chosen.remove(call.launch)
                launch()

        with mock.patch.object(DeviceExecutor, "timer", staticmethod(run_once)):
            graph(*training.inputs)
        # The executor's own wait would raise: most values were never written, so many an index is out of range.
        gpu.synchronize_stream(runtime.cuda.executor(flow.device("cuda", 0)).streams.compute)
    profiles = defaultdict(list)
    for profile in gpu.profile:
        profiles[profile.name].append(profile)
    return {kernel: profiles[toolchain.binary_of(kernel, architecture).name] for kernel in least}


def innermost_loop(binary, instruction):
    """The machine instructions of the shortest loop that has this one, or none."""
    tool = next(path for path in importlib.metadata.files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.cubin)
        file.flush()
        sass = subprocess.run([tool.locate(), "-c", file.name], capture_output=True, text=True, check=True).stdout
    code = sass[: sass.rindex("EXIT")]  # slow paths come after that, and their jumps back are no loops
    spans = (code[sass.index(f"{jump[1]}:") : jump.end()] for jump in re.finditer(r"BRA\S* .*`\((\.L_x_\d+)\)", code))
    loops = (re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\w+)", span) for span in spans)
    return min((loop for loop in loops if instruction in loop), key=len, default=[])
