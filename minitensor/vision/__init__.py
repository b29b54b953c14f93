"""Models, data sets and transforms for images. Image files, plots and downloads need the `vision` extra."""

from minitensor.vision import (
    datasets,
    io,
    models,
    ops,
    plots,
    pretrained,
    scripting,
    tasks,
    training,
    transforms,
    utils,
)
from minitensor.vision.idx import read_idx
from minitensor.vision.image_files import load_image
from minitensor.vision.preprocessing import Preprocessing

__all__ = [
    "Preprocessing",
    "datasets",
    "io",
    "load_image",
    "models",
    "ops",
    "plots",
    "pretrained",
    "read_idx",
    "scripting",
    "tasks",
    "training",
    "transforms",
    "utils",
]
