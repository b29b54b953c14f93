"""Builds a model from its recipe and runs it, on whichever library is `torch`.

As a program, it takes the paths of recordings, and prints a line for each: its name, and what is wrong or "ok". After
`--compiled` the models run under `compile`, and "ok" is followed by "whole", or by why the model was compiled in parts.
"""

import importlib.util
import json
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from safetensors.numpy import load_file

Arrays = dict[str, np.ndarray]
Json = dict[str, Any]

TOLERANCE = {"output": 1e-4, "gradient": 1e-2}  # A ReLU input that rounds across 0 can move a gradient by 1e-3.


def load(library: str) -> Any:
    """Import a library. Without torchvision, timm gets a placeholder: its models use none of it."""
    if library == "transformers":
        importlib.import_module("transformers.modeling_utils")
    elif "timm" not in sys.modules and importlib.util.find_spec("torchvision") is None:
        parts = ("", ".ops", ".ops.misc", ".datasets", ".transforms", ".transforms.functional")
        blank = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
        sys.modules.update({f"torchvision{part}": blank for part in parts})
    return importlib.import_module(library)


def build(library: str, recipe: Json) -> Any:
    if library == "timm":
        return load(library).create_model(recipe["model"], **recipe["config"]).eval()
    kind = getattr(load(library), recipe["model"])
    return kind(load(library).CONFIG_MAPPING[recipe["type"]].from_dict(json.loads(json.dumps(recipe["config"])))).eval()


def section(arrays: Arrays, title: str) -> Arrays:
    return {key.partition(":")[2]: array for key, array in arrays.items() if key.startswith(f"{title}:")}


def run(model: Any, recipe: Json, arrays: Arrays) -> Arrays:
    """Load the weights, and give the first few outputs and the gradients of a fixed weighted sum of those."""

    def tensors(title: str) -> Json:
        found = section(arrays, title).items()
        return {key: torch.from_numpy(a.astype(np.float32 if a.dtype == np.float16 else a.dtype)) for key, a in found}

    model.load_state_dict(tensors("weight"))
    result = model(**tensors("input"), **recipe["options"])
    named = result.items() if isinstance(result, dict) else enumerate(result if isinstance(result, tuple) else [result])
    values = [(key, value[-1] if key == "feature_maps" else value) for key, value in named]
    outputs = [(key, value) for key, value in values if isinstance(value, torch.Tensor) and value.requires_grad][:3]
    results, loss = {}, torch.zeros(())
    for key, value in outputs:
        results[f"output:{key}"] = array = value.detach().numpy().copy()
        weights = np.random.RandomState(0).standard_normal(array.size).astype(np.float32).reshape(array.shape)
        loss = loss + (value * torch.from_numpy(weights)).sum()
    if not outputs:
        raise ValueError("no output has a gradient")
    loss.backward()
    return results | {f"gradient:{k}": p.grad.numpy().copy() for k, p in model.named_parameters() if p.grad is not None}


def excess(key: str, got: Arrays, wanted: Arrays) -> float:
    """The relative error of one result, in tolerances: over 1 fails."""
    if key not in got or got[key].shape != wanted[key].shape or got[key].dtype != wanted[key].dtype:
        return np.inf
    exact: np.ndarray = wanted[key].astype(np.float64)
    error = np.linalg.norm(got[key] - exact) / np.linalg.norm(exact) / TOLERANCE[key.partition(":")[0]]
    return float(error) if np.isfinite(error) else np.inf


def check(model: Any, recipe: Json, arrays: Arrays) -> str:
    model.zero_grad()
    got = run(model, recipe, arrays)
    error, key = max((excess(key, got, arrays), key) for key in arrays if key.startswith(tuple(TOLERANCE)))
    assert error <= 1, f"{key} is off by {error:.1f} tolerances"
    return "ok"


def check_compiled(model: Any, recipe: Json, arrays: Arrays) -> str:
    """A first call that has caches to fill is eager, so then there is a second."""
    from minitensor.graph.compiled.plan import Plan  # which PyTorch's side has no use for

    compiled = torch.compile(model)
    counting = patch.object(Plan, "__call__", autospec=True, side_effect=Plan.__call__)
    with warnings.catch_warnings(record=True, action="always") as caught, counting as calls:
        check(compiled, recipe, arrays)
        if not calls.called:
            check(compiled.train().eval(), recipe, arrays)  # which clears the caches that hold a history
    reasons = [text for warning in caught if (text := str(warning.message)).startswith("compile:")]
    if reasons or not calls.called or not compiled._call._session.root.plans:
        return "ok, in parts: " + " ".join(" ".join(x.splitlines()[:2]) for x in reasons).partition("whole: ")[2]
    return "ok, whole"


def cause(error: BaseException) -> str:
    """The first error of a chain, and where it was raised, in a line."""
    while error.__cause__:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[-1:] if frame.filename != __file__]
    places = [f"({Path(frame.filename).name}:{frame.lineno})" for frame in frames]
    return " ".join([f"{type(error).__name__}:", *str(error)[:600].split(), *places])


if __name__ == "__main__":
    assert torch.Tensor.__module__.startswith("minitensor")
    is_compiled = sys.argv[1:2] == ["--compiled"]
    for path in map(Path, sys.argv[1 + is_compiled :]):
        try:
            recipe, arrays = json.loads(Path(f"{path}.json").read_text()), load_file(f"{path}.safetensors")
            verdict = (check_compiled if is_compiled else check)(build(path.parent.name, recipe), recipe, arrays)
        except Exception as error:
            verdict = cause(error)
        print(f"{path.parent.name}/{path.name}\t{verdict}", flush=True)
