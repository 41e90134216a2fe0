"""MNIST's training set (LeCun, Cortes and Burges), from its official files."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from reproduce.damage import DataError
from reproduce.datasets.files import Download

SOURCE = "https://ossci-datasets.s3.amazonaws.com/mnist"
IMAGES = Download(f"{SOURCE}/train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873")
LABELS = Download(f"{SOURCE}/train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432")


def load(data: Path) -> tuple[Tensor, Tensor]:
    """Rows of pixels in [0, 1], and their labels."""
    image_path, images = _read(data, IMAGES, item_shape=(28, 28), highest=255)
    label_path, labels = _read(data, LABELS, item_shape=(), highest=9)
    if len(images) != len(labels):
        raise DataError(
            f"{image_path} holds {len(images)} images, but {label_path} {len(labels)} labels. "
            f"Delete both, and download {IMAGES.url} and {LABELS.url} again."
        )
    return images.flatten(1) / 255, labels.long()


def _read(
    data: Path, file: Download, item_shape: tuple[int, ...], highest: int
) -> tuple[Path, Tensor]:
    dimensions = 1 + len(item_shape)
    folders = (data, data / "mnist", data / "MNIST" / "raw", data / "raw")  # torchvision's last
    names = (file.name, file.name.removesuffix(".gz"))
    candidates = (folder / name for folder in folders for name in names)
    path = next(filter(Path.is_file, candidates), None) or file.fetch(data)
    with file.reading(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = np.frombuffer(content, ">u4", 1 + dimensions)
        values = np.frombuffer(content, np.uint8, offset=4 * (1 + dimensions))
        if magic != 0x800 + dimensions or not 0 < values.size == np.prod(shape):
            raise ValueError("its header does not match its content")
        items = values.reshape(shape)
        if items.shape[1:] != item_shape:
            raise ValueError(f"its items have the shape {items.shape[1:]}, not {item_shape}")
        if items.max() > highest:
            raise ValueError(f"it has values above {highest}")
    return path, torch.tensor(items)
