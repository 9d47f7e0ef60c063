"""Handwritten digits. A sample is float32 [784] pixels from -1 to 1, and the digit."""

from __future__ import annotations

import gzip
from collections.abc import Iterator

import numpy as np

from lodflow._paddle.dataset import common
from lodflow_core.errors import api

__all__ = ["test", "train"]

URL_PREFIX = "https://dataset.bj.bcebos.com/mnist/"
TRAIN_IMAGE_URL = URL_PREFIX + "train-images-idx3-ubyte.gz"
TRAIN_IMAGE_MD5 = "f68b3c2dcbeaaa9fbdd348bbdeb94873"
TRAIN_LABEL_URL = URL_PREFIX + "train-labels-idx1-ubyte.gz"
TRAIN_LABEL_MD5 = "d53e105ee54ea40749a09fcbcd1e9432"
TEST_IMAGE_URL = URL_PREFIX + "t10k-images-idx3-ubyte.gz"
TEST_IMAGE_MD5 = "9fb629c4189551a2d022fa330f9573f3"
TEST_LABEL_URL = URL_PREFIX + "t10k-labels-idx1-ubyte.gz"
TEST_LABEL_MD5 = "ec29112dd5afa0611ce80d1b7f02629c"


def _read_idx(path: str) -> np.ndarray:
    """An IDX file of bytes: its fourth byte is the rank, and the sizes follow."""
    with gzip.open(path) as file:
        shape = np.frombuffer(file.read(4 * file.read(4)[3]), ">u4")
        return np.frombuffer(file.read(), np.uint8).reshape(shape)


@api
def reader_creator(image_filename: str, label_filename: str, buffer_size: int) -> common.Reader:
    """A reader of any two files in MNIST's format, which converts `buffer_size` images at once."""

    def read() -> Iterator[tuple[np.ndarray, int]]:
        images, labels = _read_idx(image_filename), _read_idx(label_filename)
        for start in range(0, len(labels), buffer_size):
            rows = slice(start, start + buffer_size)
            pixels = images[rows].astype(np.float32) / 255 * 2 - 1
            yield from zip(pixels.reshape(len(pixels), -1), labels[rows].tolist(), strict=True)

    return read


@api
def train() -> common.Reader:
    """The 60,000 training images."""
    images = common.download(TRAIN_IMAGE_URL, "mnist", TRAIN_IMAGE_MD5)
    return reader_creator(images, common.download(TRAIN_LABEL_URL, "mnist", TRAIN_LABEL_MD5), 100)


@api
def test() -> common.Reader:
    """The 10,000 test images."""
    images = common.download(TEST_IMAGE_URL, "mnist", TEST_IMAGE_MD5)
    return reader_creator(images, common.download(TEST_LABEL_URL, "mnist", TEST_LABEL_MD5), 100)


@api
def fetch() -> None:
    """Download the files that are not cached."""
    train()
    test()
