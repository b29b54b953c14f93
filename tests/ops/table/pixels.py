"""The arithmetic of image transforms."""

import numpy as np

from minitensor.ops.common.pointwise import floating_input
from minitensor.vision.transforms import functional
from tests.ops.table.row import FLOATS, Input, Row

COLOURS = Input(low=0, high=1)
MEAN, STD = np.array([0.5, 0.25, 0.75]), np.array([0.5, 2, 4])


def transform(name, call, reference, **options):
    """For floats. Images of bytes are held to Pillow's results in tests/vision."""

    def on_floats(library, x):
        floating_input(name.split()[0], x)
        return call(x)

    return Row(name, on_floats, reference, (COLOURS,), FLOATS, peer=False, slow=True, **options)


def luma(x):
    return np.einsum("nchw,c->nhw", x, [0.2989, 0.587, 0.114])[:, None]


ROWS = [
    transform(
        "adjust_saturation",
        lambda x: functional.adjust_saturation(x, 1.25),
        lambda x: np.clip(1.25 * x - 0.25 * luma(x), 0, 1),
    ),
    transform(
        "normalize image",
        lambda x: functional.normalize(x, MEAN.tolist(), STD.tolist()),
        lambda x: (x - MEAN[:, None, None]) / STD[:, None, None],
        in_place=lambda x: functional.normalize(x, MEAN.tolist(), STD.tolist(), inplace=True),
    ),
]

REFUSALS = []
