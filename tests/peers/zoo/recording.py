"""Records PyTorch's results: weights, inputs, outputs and a few gradients, in float32 and in `eval()`.

As a program, it takes the paths of the recordings to make.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

from tests.peers.zoo.models import Arrays, Json, build, cause, excess, run, section
from tests.peers.zoo.recipes import candidates

MOST_PARAMETERS = {"transformers": 6e6, "timm": 30e6}
MOST_SECONDS = 3  # Of processor time, for PyTorch's forward and backward.


def draw_weights(model: Any) -> Arrays:
    """Weights at which every branch matters. Usual ones leave activations almost linear, and some branches at zero."""
    random = np.random.default_rng(0)
    for parameter in model.parameters():
        array = parameter.detach().numpy()
        if array.dtype == np.float32 and array.size:
            noise, fan_in = random.standard_normal(array.shape, np.float32), array.size // (array.shape or [1])[0]
            is_matrix = sum(extent > 1 for extent in array.shape) > 1
            array[...] = (noise * fan_in**-0.5 if is_matrix else array + 0.1 * noise).astype(np.float16)
    state = {f"weight:{key}": value.numpy().copy() for key, value in model.state_dict().items()}
    halves = {key: a.astype(np.float16) for key, a in state.items() if a.dtype == np.float32}
    return state | {key: half for key, half in halves.items() if np.array_equal(half, state[key])}


def record(library: str, recipe: Json, model: Any, arrays: Arrays) -> Arrays:
    """A model's results that a second build repeats when its weights are off by a rounding error."""
    model.zero_grad()
    start = time.process_time()
    results = run(model, recipe, arrays)
    if time.process_time() - start > MOST_SECONDS:
        raise TimeoutError("too slow")
    random, nudged = np.random.default_rng(1), dict(arrays)
    for key, a in section(arrays, "weight").items():
        if a.dtype == np.float16:
            nudged[f"weight:{key}"] = np.asarray(a * random.uniform(1 - 2e-7, 1 + 2e-7, a.shape), np.float32)
    again = run(build(library, recipe), recipe, nudged)
    steady = [key for key, a in results.items() if a.size < 2e6 and excess(key, again, results) < 0.1]
    outputs = [key for key in results if key.startswith("output")]
    gradients = [key for key in steady if key.startswith("gradient") and 1 < results[key].size < 1e5]
    if not gradients or not set(outputs) <= set(steady):
        raise ArithmeticError("results are random, not finite, huge or too sensitive to rounding")
    return {key: results[key] for key in outputs + [gradients[i * (len(gradients) - 1) // 7] for i in range(8)]}


def write(path: Path) -> None:
    """Writes PATH.safetensors and then PATH.json, or else PATH.skipped, which says why no recipe served."""
    library, errors = path.parent.name, []
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        recipes = list(candidates(library, path.name))
    except Exception as error:  # its default settings are refused, or it needs another package
        recipes, errors = [], [cause(error)[:200]]
    for recipe, choices in recipes:
        try:
            with torch.device("meta"):
                count = sum(parameter.numel() for parameter in build(library, recipe).parameters())
            if count > MOST_PARAMETERS[library] or not choices:
                raise ValueError(f"{count} parameters" if choices else "takes no simple input")
            torch.manual_seed(0)
            weights = draw_weights(model := build(library, recipe))
        except Exception as error:
            errors.append(cause(error)[:200])
            continue
        for inputs in choices:
            arrays = weights | {f"input:{key}": array for key, array in inputs.items()}
            try:
                save_file(arrays | record(library, recipe, model, arrays), f"{path}.safetensors")
                Path(f"{path}.json").write_text(json.dumps(recipe, indent=1))
                return
            except Exception as error:
                errors.append(cause(error)[:200])
    Path(f"{path}.skipped").write_text("\n".join(dict.fromkeys(errors)))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        write(Path(argument))
