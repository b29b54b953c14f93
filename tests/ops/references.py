"""Plain NumPy versions of the ops that NumPy lacks. Arguments that come in pairs are always pairs here."""

import itertools
import math

import numpy as np


def _taps(x, weight, stride, padding, dilation):
    """The padded images, and for each tap of the weight, its index there and the index of the pixels it meets."""
    padded = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in padding)])
    axes = [
        [slice(tap * gap, size - (taps - 1 - tap) * gap, step) for tap in range(taps)]
        for size, taps, step, gap in zip(padded.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    ]
    return padded, [((..., i, j), (..., axes[0][i], axes[1][j])) for i, j in np.ndindex(weight.shape[2:])]


def _grouped(array, axis, groups):
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def conv2d(x, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    padded, taps = _taps(x, weight, stride, padding, dilation)
    padded, filters = _grouped(padded, 1, groups), _grouped(weight, 0, groups)
    y = sum(np.einsum("ngchw,gfc->ngfhw", padded[pixels], filters[tap]) for tap, pixels in taps)
    y = y.reshape(len(x), len(weight), *y.shape[3:])
    return y if bias is None else y + bias[:, None, None]


def conv2d_grads(dy, x, weight, stride, padding, dilation, groups):
    """For the input, the weight and the bias."""
    padded, taps = _taps(x, weight, stride, padding, dilation)
    dx, dweight, g = np.zeros(padded.shape), np.zeros(weight.shape), _grouped(dy, 1, groups)
    for tap, pixels in taps:
        _grouped(dx, 1, groups)[pixels] += np.einsum("ngfhw,gfc->ngchw", g, _grouped(weight, 0, groups)[tap])
        _grouped(dweight, 0, groups)[tap] = np.einsum("ngfhw,ngchw->gfc", g, _grouped(padded, 1, groups)[pixels])
    (top, left), (height, width) = padding, x.shape[2:]
    return dx[..., top : top + height, left : left + width], dweight, dy.sum((0, 2, 3))


def sliding(size, taps, stride, padding=0, dilation=1, ceil_mode=False):
    """The windows along one axis, each as the places that it covers in the image and its padding."""
    span = (taps - 1) * dilation + 1
    starts = range(-padding, size + padding - span + (stride if ceil_mode else 1), stride)
    return [
        range(start, min(start + span, size + padding), dilation) for start in starts if start < size or not ceil_mode
    ]


def adaptive(size, count):
    return [range(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]


def _windows(x, down, along):
    """For each output pixel: its index, the flat places of its window in the image, and its size with padding."""
    height, width = x.shape[-2:]
    for (i, rows), (j, columns) in itertools.product(enumerate(down), enumerate(along)):
        places = [
            row * width + column for row in rows for column in columns if 0 <= row < height and 0 <= column < width
        ]
        yield (..., i, j), np.array(places, "int64"), len(rows) * len(columns)


def _flat(x):
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def max_pool(x, down, along):
    """The maxima and their places. The first of equals wins, but the last NaN."""
    shape = *x.shape[:-2], len(down), len(along)
    y, winners = np.zeros(shape, x.dtype), np.zeros(shape, "int64")
    for pixel, places, _ in _windows(x, down, along):
        values = _flat(x)[..., places]
        nans = np.isnan(values)
        y[pixel] = values.max(-1)
        winners[pixel] = np.where(nans.any(-1), places[::-1][nans[..., ::-1].argmax(-1)], places[values.argmax(-1)])
    return y, winners


def average_pool(x, down, along, count_padding=True, divisor=None):
    y = np.zeros((*x.shape[:-2], len(down), len(along)))
    for pixel, places, size in _windows(x, down, along):
        y[pixel] = _flat(x)[..., places].sum(-1) / (divisor or (size if count_padding else len(places)))
    return y


def batch_norm(x, mean=None, variance=None, weight=1.0, bias=0.0, eps=1e-5):
    x = np.moveaxis(x, 1, -1)
    if mean is None:
        others = tuple(range(x.ndim - 1))
        mean, variance = x.mean(others), x.var(others)
    return np.moveaxis((x - mean) / np.sqrt(variance + eps) * weight + bias, -1, 1)


def log_softmax(x, axis):
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def philox(counter, key):
    """Philox4x32-10, from four words and two to four words."""
    low, (a, b, c, d), (k0, k1) = np.uint64(2**32 - 1), (np.asarray(word, "uint64") for word in counter), key
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ k0, second & low, (first >> 32) ^ d ^ k1, first & low
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def random_words(seed, offset, shape, round_number=0):
    """The two 64-bit words of each element of a draw."""
    index = np.arange(math.prod(shape)).reshape(shape)
    a, b, c, d = philox((index, round_number << 24, offset % 2**32, offset >> 32), (seed % 2**32, seed >> 32))
    return a | (b << 32), c | (d << 32)


def short_time_spectra(signals, window, hop):
    """Of frames that are centred on every `hop`th sample, with the signals mirrored at their ends."""
    padded = np.pad(signals, [(0, 0), (len(window) // 2,) * 2], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, len(window), -1)[:, ::hop]
    return np.fft.rfft(frames * window).swapaxes(1, 2)
