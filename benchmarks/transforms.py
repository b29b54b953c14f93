"""Image transforms, and beside each the work that torchvision's version 2 asks of PyTorch or of Pillow for it."""

import importlib
import itertools
import math

import numpy as np
from PIL import Image

HEIGHT, WIDTH, SIDE = 375, 500, 224  # a usual photograph of ImageNet, and what a network takes
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
REPEATS = 10


class Peer:
    """The functions of `transforms.v2.functional` that are raced, for tensors."""

    def __init__(self, torch):
        self.torch, self.F = torch, torch.nn.functional

    def _as_floats(self, x, compute):
        y = compute(x.float())
        return y if x.is_floating_point() else y.round_().to(x.dtype)

    def to_tensor(self, image):
        return self.torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255)

    def to_dtype(self, x, dtype, scale):
        return x.to(dtype).mul_(1 / 255)

    def normalize(self, x, mean, std):
        mean, std = (self.torch.as_tensor(values).view(-1, 1, 1) for values in (mean, std))
        return x.sub(mean).div_(std)

    def hflip(self, x):
        return x.flip(-1)

    def resize(self, x, size):
        if isinstance(x, Image.Image):
            return x.resize(size[::-1], Image.Resampling.BILINEAR)
        return self.F.interpolate(x[None], size, mode="bilinear", antialias=True)[0]

    def resized_crop(self, x, top, left, height, width, size):
        if isinstance(x, Image.Image):
            return self.resize(x.crop((left, top, left + width, top + height)), size)
        return self.resize(x[:, top : top + height, left : left + width], size)

    def pad(self, x, margin, padding_mode):
        return self.F.pad(x[None], [margin] * 4, padding_mode)[0]

    def _grey(self, x):
        red, green, blue = x.unbind(-3)
        return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114).unsqueeze(-3)

    def _blend(self, x, other, ratio):
        white = 1 if x.is_floating_point() else 255
        return x.mul(ratio).add_(other, alpha=1 - ratio).clamp_(0, white).to(x.dtype)

    def rgb_to_grayscale(self, x):
        return self._grey(x).to(x.dtype)

    def adjust_brightness(self, x, factor):
        return x.mul(factor).clamp_(0, 1 if x.is_floating_point() else 255).to(x.dtype)

    def adjust_saturation(self, x, factor):
        return self._blend(x, self._grey(x) if x.is_floating_point() else self._grey(x).floor_(), factor)

    def adjust_contrast(self, x, factor):
        grey = self._grey(x) if x.is_floating_point() else self._grey(x).floor_()
        return self._blend(x, grey.mean((-3, -2, -1), keepdim=True), factor)

    def adjust_hue(self, x, turn):
        def turned(x):
            (red, green, blue), (low, high) = x.unbind(-3), x.aminmax(dim=-3)
            chroma = high - low
            spread = chroma.where(chroma > 0, 1)
            others = (blue - red).div_(spread).add_(2).where(green == high, (red - green).div_(spread).add_(4))
            sixths = (green - blue).div_(spread).where(red == high, others).add_(6 * turn)
            places = self.torch.stack([sixths + 5, sixths + 3, sixths + 1]).remainder_(6)
            return high - places.minimum(4 - places).clamp_(0, 1).mul_(chroma)

        return self._as_floats(x, turned)

    def gaussian_blur(self, x, size, sigma):
        bell = (self.torch.arange(size) - size // 2).div(sigma).square().mul(-0.5).softmax(0)
        kernel = (bell[:, None] * bell).expand(3, 1, size, size)
        return self._as_floats(x, lambda x: self.F.conv2d(self.pad(x, size // 2, "reflect")[None], kernel, groups=3)[0])

    def adjust_sharpness(self, x, factor):
        kernel = (self.torch.tensor([[1.0, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13).expand(3, 1, 3, 3)
        result = x.to(self.torch.float32, copy=True)
        smooth, inner = self.F.conv2d(result[None], kernel, groups=3)[0], result[:, 1:-1, 1:-1]
        inner.add_((smooth if x.is_floating_point() else smooth.round_()).sub_(inner), alpha=1 - factor)
        return result.clamp_(0, 1 if x.is_floating_point() else 255).to(x.dtype)

    def rotate(self, x, degrees, mode):
        torch, (height, width) = self.torch, x.shape[-2:]
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        points = torch.empty(1, height, width, 3)
        points[..., 0] = torch.linspace(0.5 - width / 2, width / 2 - 0.5, width)
        points[..., 1] = torch.linspace(0.5 - height / 2, height / 2 - 0.5, height)[:, None]
        points[..., 2] = 1
        turn = torch.tensor([[[cos, sin], [-sin, cos], [0, 0]]]) / torch.tensor([width / 2, height / 2])
        grid = points.view(1, -1, 3).bmm(turn).view(1, height, width, 2)
        return self._as_floats(x, lambda x: self.F.grid_sample(x[None], grid, mode, align_corners=False)[0])

    def solarize(self, x, threshold):
        return self.torch.where(x >= threshold, x.bitwise_not(), x)

    def autocontrast(self, x):
        x, dtype = x.float(), x.dtype
        low, high = x.amin((-2, -1), keepdim=True), x.amax((-2, -1), keepdim=True)
        return x.sub_(low).div_((high - low) / 255).clamp_(0, 255).to(dtype)

    def equalize(self, x):
        levels = x.flatten(-2).long()
        counts = levels.new_zeros(3, 256, dtype=self.torch.int32)
        counts.scatter_add_(-1, levels, counts.new_ones(1).expand_as(levels))
        darker = counts.cumsum(-1) - counts
        step = darker.gather(-1, counts.cumsum(-1).argmax(-1, keepdim=True)) // 255
        table = ((darker + step // 2) // step.clamp(min=1)).clamp_(max=255).to(x.dtype)
        return table.gather(-1, levels).view_as(x).where(step[..., None] > 0, x)


def _boxes():
    """Each of another size, as random crops are. So nothing that was prepared for one serves the next."""
    sides = itertools.product(range(200, 350, 3), range(250, 450, 3))
    return itertools.cycle([(11, 23, *each) for each in np.random.default_rng(0).permutation([*sides]).tolist()])


def _for_training(f, x, box, api):
    x = f.hflip(f.resized_crop(x, *box, (SIDE, SIDE)))
    return f.normalize(f.to_dtype(x, api.float32, True), MEAN, STD)


# The forms of image that each is raced on, and its call on the functions, an image, a box, and the framework.
TRANSFORMS = {
    "to_tensor": (["Pillow"], lambda f, x, *_: f.to_tensor(x)),
    "to_dtype": (["uint8"], lambda f, x, _, api: f.to_dtype(x, api.float32, True)),
    "normalize": (["float32"], lambda f, x, *_: f.normalize(x, MEAN, STD)),
    "hflip": (["uint8", "float32"], lambda f, x, *_: f.hflip(x)),
    "resize": (["Pillow", "uint8", "decoded", "float32"], lambda f, x, *_: f.resize(x, (256, 341))),
    "resized_crop": (["Pillow", "uint8", "decoded"], lambda f, x, box, _: f.resized_crop(x, *box, (SIDE, SIDE))),
    "pad": (["uint8", "float32"], lambda f, x, *_: f.pad(x, 16, padding_mode="reflect")),
    "rgb_to_grayscale": (["uint8", "float32"], lambda f, x, *_: f.rgb_to_grayscale(x)),
    "adjust_brightness": (["uint8", "float32"], lambda f, x, *_: f.adjust_brightness(x, 1.3)),
    "adjust_contrast": (["uint8", "float32"], lambda f, x, *_: f.adjust_contrast(x, 1.3)),
    "adjust_saturation": (["uint8", "float32"], lambda f, x, *_: f.adjust_saturation(x, 1.3)),
    "adjust_hue": (["uint8", "float32"], lambda f, x, *_: f.adjust_hue(x, 0.1)),
    "adjust_sharpness": (["uint8"], lambda f, x, *_: f.adjust_sharpness(x, 1.5)),
    "gaussian_blur": (["uint8", "float32"], lambda f, x, *_: f.gaussian_blur(x, 9, 1.5)),
    "rotate, nearest": (["uint8"], lambda f, x, *_: f.rotate(x, 17, "nearest")),
    "rotate, bilinear": (["uint8", "float32"], lambda f, x, *_: f.rotate(x, 17, "bilinear")),
    "solarize": (["uint8"], lambda f, x, *_: f.solarize(x, 128)),
    "autocontrast": (["uint8"], lambda f, x, *_: f.autocontrast(x)),
    "equalize": (["uint8"], lambda f, x, *_: f.equalize(x)),
    "crop, flip and normalize": (["uint8", "decoded"], _for_training),
}


def transform_of(api, name, form):
    """A function that transforms the next image. A "decoded" one has its channels side by side, as a JPEG's are."""
    pixels = np.random.default_rng(0).integers(10, 240, (HEIGHT, WIDTH, 3), np.uint8)
    decoded = api.from_numpy(pixels).permute(2, 0, 1)
    forms = {"Pillow": Image.fromarray(pixels), "decoded": decoded, "uint8": decoded.contiguous()}
    image, boxes = forms.get(form, forms["uint8"] / 255), _boxes()
    functions = (
        Peer(api) if api.__name__ == "torch" else importlib.import_module("minitensor.vision.transforms.v2").functional
    )
    return lambda: TRANSFORMS[name][1](functions, image, next(boxes), api)


def transform(framework, name, form):
    """The step returns the mean and the deviation of a part of its last image, to show that both sides do the same."""
    run = transform_of(framework.api, name, form)

    def step():
        for _ in range(REPEATS):
            result = run()
        part = np.asarray(result.crop((0, 0, 8, 8)) if isinstance(result, Image.Image) else result[:, 100:108, 100:108])
        return float(part.mean()), float(part.std())

    return step
