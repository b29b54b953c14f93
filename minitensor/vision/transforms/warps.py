"""The transforms that turn, shear and tilt an image at random."""

from collections.abc import Sequence

from minitensor.vision.imaging import warping
from minitensor.vision.imaging.images import Fill, Image, Interpolation, InterpolationMode
from minitensor.vision.imaging.warping import Point
from minitensor.vision.transforms.base import ImageTransform, Occasional, Params, Range, random_offset, uniform

Angles = float | Sequence[float]


def _either_way(angles: Angles) -> Sequence[float]:
    return angles if isinstance(angles, Sequence) else (-angles, angles)


class RandomRotation(ImageTransform):
    """Turn anticlockwise by an angle within `degrees`, which is a range or the most either way."""

    def __init__(
        self,
        degrees: Angles,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Point | None = None,
        fill: Fill = 0,
    ) -> None:
        self.degrees = self._range("degrees", _either_way(degrees))
        self.interpolation = warping.warp_mode(self._name, interpolation)
        self.expand, self.center, self.fill = expand, center, fill

    @staticmethod
    def get_params(degrees: Sequence[float]) -> float:
        """Draw an angle."""
        return uniform(*degrees)

    def make_params(self, flat_inputs: list[Image]) -> Params:
        return {"angle": self.get_params(self.degrees)}

    def transform(self, inpt: Image, params: Params) -> Image:
        return warping.rotate(inpt, params["angle"], self.interpolation, self.expand, self.center, self.fill)


class RandomAffine(ImageTransform):
    """Turn, shift, scale and shear an image by random amounts, and keep its size.

    `translate` is the longest shift across and down, as shares of the image. `shear` is the most either way along x, a
    range along x, or that and a range along y.
    """

    def __init__(
        self,
        degrees: Angles,
        translate: Sequence[float] | None = None,
        scale: Range | None = None,
        shear: Angles | None = None,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = 0,
        center: Point | None = None,
    ) -> None:
        if translate is not None and not (len(translate) == 2 and all(0 <= share <= 1 for share in translate)):
            raise ValueError(f"RandomAffine: translate must be two shares between 0 and 1, not {translate}")
        self.degrees, self.translate = self._range("degrees", _either_way(degrees)), translate
        self.scale = None if scale is None else self._range("scale", scale, least=0)
        shears = _either_way(shear or 0)
        self.shear = self._range("shear", shears[:2]) + self._range("shear", shears[2:] or (0, 0))
        self.interpolation, self.fill, self.center = warping.warp_mode(self._name, interpolation), fill, center

    @staticmethod
    def get_params(
        degrees: Sequence[float],
        translate: Sequence[float] | None,
        scale_ranges: Sequence[float] | None,
        shears: Sequence[float] | None,
        img_size: Sequence[int],
    ) -> tuple[float, tuple[int, int], float, tuple[float, float]]:
        """Draw the `angle`, `translate`, `scale` and `shear` of `affine`, for an image of this width and height."""
        reaches = (share * side for share, side in zip(translate or (0, 0), img_size, strict=True))
        across, down = (round(uniform(-reach, reach)) for reach in reaches)
        shears = shears or (0, 0)
        shear = uniform(*shears[:2]), uniform(*shears[2:] or (0, 0))
        return uniform(*degrees), (across, down), uniform(*scale_ranges or (1, 1)), shear

    def make_params(self, flat_inputs: list[Image]) -> Params:
        size = self._common_size(flat_inputs)[::-1]
        drawn = self.get_params(self.degrees, self.translate, self.scale, self.shear, size)
        return dict(zip(("angle", "translate", "scale", "shear"), drawn, strict=True))

    def transform(self, inpt: Image, params: Params) -> Image:
        return warping.affine(inpt, **params, interpolation=self.interpolation, fill=self.fill, center=self.center)


class RandomPerspective(Occasional):
    """With probability `p`, move each corner inwards, by up to `distortion_scale` of the way to the middle."""

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        fill: Fill = 0,
    ) -> None:
        if not 0 <= distortion_scale <= 1:
            raise ValueError(f"RandomPerspective: distortion_scale must be between 0 and 1, not {distortion_scale}")
        super().__init__(p)
        self.distortion_scale, self.fill = distortion_scale, fill
        self.interpolation = warping.warp_mode(self._name, interpolation)

    @staticmethod
    def get_params(width: int, height: int, distortion_scale: float) -> tuple[list[list[int]], list[list[int]]]:
        """The corners (x, y), clockwise from the top left, and a draw of where they go."""

        def inwards(place: int, side: int) -> int:
            return abs(place - random_offset(int(distortion_scale * (side // 2))))

        corners = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]
        return corners, [[inwards(x, width), inwards(y, height)] for x, y in corners]

    def make_params(self, flat_inputs: list[Image]) -> Params:
        height, width = self._common_size(flat_inputs)
        starts, ends = self.get_params(width, height, self.distortion_scale)
        return {"startpoints": starts, "endpoints": ends}

    def transform(self, inpt: Image, params: Params) -> Image:
        return warping.perspective(inpt, **params, interpolation=self.interpolation, fill=self.fill)
