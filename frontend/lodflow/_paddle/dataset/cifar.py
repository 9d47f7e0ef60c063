"""Small photographs. A sample is float32 [3072] pixels from 0 to 1 (CHW), and the class."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lodflow._paddle.dataset import _archives, common
from lodflow_core.errors import api
from lodflow_fluid.formats.pickles import parse_state

__all__ = ["test10", "test100", "train10", "train100"]

URL_PREFIX = "https://dataset.bj.bcebos.com/cifar/"
CIFAR10_URL = URL_PREFIX + "cifar-10-python.tar.gz"
CIFAR10_MD5 = "c58f30108f718f92721af3b95e74349a"
CIFAR100_URL = URL_PREFIX + "cifar-100-python.tar.gz"
CIFAR100_MD5 = "eb9058c3a382ffc7106e4002c42a8d85"


@api
def reader_creator(filename: str, sub_name: str, cycle: bool = False) -> common.Reader:
    """A reader of the archive's batches that have `sub_name` in their names; endless if `cycle`."""

    def read() -> Iterator[tuple[np.ndarray, int]]:
        while True:
            for file in _archives.members(filename, lambda name: sub_name in name):
                batch = parse_state(file.read(), filename)
                labels = batch["labels" if "labels" in batch else "fine_labels"]
                for pixels, label in zip(batch["data"], labels, strict=True):
                    yield (pixels / 255).astype(np.float32), int(label)
            if not cycle:
                return

    return read


@api
def train10(cycle: bool = False) -> common.Reader:
    """CIFAR-10's training images."""
    return reader_creator(common.download(CIFAR10_URL, "cifar", CIFAR10_MD5), "data_batch", cycle)


@api
def test10(cycle: bool = False) -> common.Reader:
    """CIFAR-10's test images."""
    return reader_creator(common.download(CIFAR10_URL, "cifar", CIFAR10_MD5), "test_batch", cycle)


@api
def train100() -> common.Reader:
    """CIFAR-100's training images, with their fine labels."""
    return reader_creator(common.download(CIFAR100_URL, "cifar", CIFAR100_MD5), "train")


@api
def test100() -> common.Reader:
    """CIFAR-100's test images, with their fine labels."""
    return reader_creator(common.download(CIFAR100_URL, "cifar", CIFAR100_MD5), "test")


@api
def fetch() -> None:
    """Download the archives that are not cached."""
    train10()
    train100()
