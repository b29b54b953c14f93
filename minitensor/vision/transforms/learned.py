"""The policies of AutoAugment (Cubuk et al., 2019)."""

import enum
import functools


class AutoAugmentPolicy(enum.Enum):
    """The data set that a policy was learned on."""

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"


# Pairs of edits. Each has a chance, and most a magnitude from 0 to 9.
_TABLES = {
    AutoAugmentPolicy.IMAGENET: """
        Posterize 0.4 8, Rotate 0.6 9;        Solarize 0.6 5, AutoContrast 0.6;     Equalize 0.8, Equalize 0.6;
        Posterize 0.6 7, Posterize 0.6 6;     Equalize 0.4, Solarize 0.2 4;         Equalize 0.4, Rotate 0.8 8;
        Solarize 0.6 3, Equalize 0.6;         Posterize 0.8 5, Equalize 1;          Rotate 0.2 3, Solarize 0.6 8;
        Equalize 0.6, Posterize 0.4 6;        Rotate 0.8 8, Color 0.4 0;            Rotate 0.4 9, Equalize 0.6;
        Equalize 0, Equalize 0.8;             Invert 0.6, Equalize 1;               Color 0.6 4, Contrast 1 8;
        Rotate 0.8 8, Color 1 2;              Color 0.8 8, Solarize 0.8 7;          Sharpness 0.4 7, Invert 0.6;
        ShearX 0.6 5, Equalize 1;             Color 0.4 0, Equalize 0.6;            Equalize 0.4, Solarize 0.2 4;
        Solarize 0.6 5, AutoContrast 0.6;     Invert 0.6, Equalize 1;               Color 0.6 4, Contrast 1 8;
        Equalize 0.8, Equalize 0.6;
    """,
    AutoAugmentPolicy.CIFAR10: """
        Invert 0.1, Contrast 0.2 6;           Rotate 0.7 2, TranslateX 0.3 9;       Sharpness 0.8 1, Sharpness 0.9 3;
        ShearY 0.5 8, TranslateY 0.7 9;       AutoContrast 0.5, Equalize 0.9;       ShearY 0.2 7, Posterize 0.3 7;
        Color 0.4 3, Brightness 0.6 7;        Sharpness 0.3 9, Brightness 0.7 9;    Equalize 0.6, Equalize 0.5;
        Contrast 0.6 7, Sharpness 0.6 5;      Color 0.7 7, TranslateX 0.5 8;        Equalize 0.3, AutoContrast 0.4;
        TranslateY 0.4 3, Sharpness 0.2 6;    Brightness 0.9 6, Color 0.2 8;        Solarize 0.5 2, Invert 0;
        Equalize 0.2, AutoContrast 0.6;       Equalize 0.2, Equalize 0.6;           Color 0.9 9, Equalize 0.6;
        AutoContrast 0.8, Solarize 0.2 8;     Brightness 0.1 3, Color 0.7 0;        Solarize 0.4 5, AutoContrast 0.9;
        TranslateY 0.9 9, TranslateY 0.7 9;   AutoContrast 0.9, Solarize 0.8 3;     Equalize 0.8, Invert 0.1;
        TranslateY 0.7 9, AutoContrast 0.9;
    """,
    AutoAugmentPolicy.SVHN: """
        ShearX 0.9 4, Invert 0.2;             ShearY 0.9 8, Invert 0.7;             Equalize 0.6, Solarize 0.6 6;
        Invert 0.9, Equalize 0.6;             Equalize 0.6, Rotate 0.9 3;           ShearX 0.9 4, AutoContrast 0.8;
        ShearY 0.9 8, Invert 0.4;             ShearY 0.9 5, Solarize 0.2 6;         Invert 0.9, AutoContrast 0.8;
        Equalize 0.6, Rotate 0.9 3;           ShearX 0.9 4, Solarize 0.3 3;         ShearY 0.8 8, Invert 0.7;
        Equalize 0.9, TranslateY 0.6 6;       Invert 0.9, Equalize 0.6;             Contrast 0.3 3, Rotate 0.8 4;
        Invert 0.8, TranslateY 0 2;           ShearY 0.7 6, Solarize 0.4 8;         Invert 0.6, Rotate 0.8 4;
        ShearY 0.3 7, TranslateX 0.9 3;       ShearX 0.1 6, Invert 0.6;             Solarize 0.7 2, TranslateY 0.6 7;
        ShearY 0.8 4, Invert 0.8;             ShearX 0.7 9, TranslateY 0.8 3;       ShearY 0.8 5, AutoContrast 0.7;
        ShearX 0.7 2, Invert 0.1;
    """,
}


def _edit(name: str, chance: str, magnitude: str = "0") -> tuple[str, float, float]:
    return name, float(chance), int(magnitude) / 9


@functools.cache
def sub_policies(policy: AutoAugmentPolicy) -> list[list[tuple[str, float, float]]]:
    """For each edit of each pair: its name, its chance, and its level from 0 to 1."""
    return [[_edit(*edit.split()) for edit in pair.split(",")] for pair in _TABLES[policy].split(";")[:-1]]
