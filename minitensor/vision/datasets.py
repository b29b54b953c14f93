"""Data sets of (image, label) pairs."""

from minitensor.vision.labelled import DatasetFolder, GeneratedPatterns, IDXDataset, ImageFolder, LabelledImages
from minitensor.vision.standard_sets import CIFAR10, CIFAR100, KMNIST, MNIST, FakeData, FashionMNIST

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "KMNIST",
    "MNIST",
    "DatasetFolder",
    "FakeData",
    "FashionMNIST",
    "GeneratedPatterns",
    "IDXDataset",
    "ImageFolder",
    "LabelledImages",
]
