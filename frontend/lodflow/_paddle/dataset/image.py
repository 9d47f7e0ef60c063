"""Reading and cropping images. As in Fluid, an image is uint8 [height, width, 3] in BGR order."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow.fluid._unsupported import unsupported
from lodflow_core import files
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, DataError, ShapeError, api

__all__ = [
    "batch_images_from_tar",
    "center_crop",
    "left_right_flip",
    "load_and_transform",
    "load_image",
    "load_image_bytes",
    "random_crop",
    "resize_short",
    "simple_transform",
    "to_chw",
]

batch_images_from_tar = unsupported(
    "dataset.image.batch_images_from_tar",
    "it writes pickles",
    fix="store the images' bytes with the save method of a lodflow.datasets.GeneratorDataset.",
)


def _pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise ArgumentError(
            "paddle.dataset.image needs Pillow, which is not installed.", fix="pip install pillow"
        ) from None
    return PIL


def _decoded(content: bytes, name: object, is_color: bool) -> np.ndarray:
    pillow = _pillow()
    try:
        image = pillow.ImageOps.exif_transpose(pillow.Image.open(io.BytesIO(content)))
        if image.mode.startswith("I"):  # 16 bits, which Pillow would clip rather than scale
            image = pillow.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.array(image.convert("RGB" if is_color else "L"))
    except (OSError, SyntaxError, ValueError, pillow.Image.DecompressionBombError) as error:
        is_unknown = isinstance(error, pillow.UnidentifiedImageError)
        raise DataError(
            f"{name} cannot be read as an image: "
            f"{'its format is unknown' if is_unknown else str(error).rstrip('.')}.",
            fix="copy it again, or leave it out of the data.",
        ) from None
    return pixels[..., ::-1].copy() if is_color else pixels


@api
def load_image_bytes(bytes: Any, is_color: bool = True) -> np.ndarray:
    """Decode an image file's content: [height, width, 3], or [height, width] in grey."""
    return _decoded(bytes, "The data", is_color)


@api
def load_image(file: str | os.PathLike[str], is_color: bool = True) -> np.ndarray:
    """Read an image file: [height, width, 3], or [height, width] in grey."""
    path = files.existing_file(
        "The image's path", os.fsdecode(file) if type(file) is bytes else file
    )
    with files.system_errors(path, "read"):
        content = path.read_bytes()
    return _decoded(content, path, is_color)


@api
def resize_short(im: np.ndarray, size: int) -> np.ndarray:
    """Scale [height, width, ...] so that the shorter side is `size`, with bicubic weights."""
    size, shorter, image = (
        whole_number("resize_short", "size", size, 1),
        min(im.shape[:2]),
        _pillow().Image,
    )
    height, width = (side * size // shorter for side in im.shape[:2])
    planes = np.moveaxis(im.reshape(*im.shape[:2], -1), -1, 0)
    planes = planes if im.dtype == np.uint8 else planes.astype(np.float32)
    scaled = [image.fromarray(x).resize((width, height), image.Resampling.BICUBIC) for x in planes]
    return np.stack(scaled, -1).reshape(height, width, *im.shape[2:]).astype(im.dtype)


@api
def to_chw(im: np.ndarray, order: Sequence[int] = (2, 0, 1)) -> np.ndarray:
    """[height, width, channels] as [channels, height, width]."""
    if im.ndim != len(order):
        raise ShapeError(
            f"to_chw: the image has the shape {im.shape}, but {len(order)} axes are reordered.",
            fix="add a channel axis to a grey image: im[..., None].",
        )
    return im.transpose(order)


def _margins(op_name: str, im: np.ndarray, size: int) -> tuple[int, int]:
    if whole_number("crop", "size", size, 1) > min(im.shape[:2]):
        raise ShapeError(
            f"{op_name}: an image of shape {im.shape} has no square of side {size}.",
            fix="enlarge it first, with resize_short.",
        )
    return im.shape[0] - size, im.shape[1] - size


@api
def center_crop(im: np.ndarray, size: int, is_color: bool = True) -> np.ndarray:
    """The middle square of [height, width, ...]."""
    top, left = (margin // 2 for margin in _margins("center_crop", im, size))
    return im[top : top + size, left : left + size]


@api
def random_crop(im: np.ndarray, size: int, is_color: bool = True) -> np.ndarray:
    """A square of [height, width, ...] at a place drawn from NumPy's generator."""
    top, left = (np.random.randint(margin + 1) for margin in _margins("random_crop", im, size))
    return im[top : top + size, left : left + size]


def left_right_flip(im: np.ndarray, is_color: bool = True) -> np.ndarray:
    """The mirror image of [height, width, ...]."""
    return im[:, ::-1]


@api
def simple_transform(
    im: np.ndarray,
    resize_size: int,
    crop_size: int,
    is_train: bool,
    is_color: bool = True,
    mean: Any = None,
) -> np.ndarray:
    """Resize and crop to float32 [channels, crop, crop], less `mean` (by channel or by pixel).

    For training, the crop is random and half of the images are mirrored.
    """
    im = (random_crop if is_train else center_crop)(resize_short(im, resize_size), crop_size)
    if is_train and np.random.randint(2) == 0:
        im = left_right_flip(im)
    im = (to_chw(im) if im.ndim == 3 else im).astype(np.float32)
    if mean is not None:
        mean = np.asarray(mean, np.float32)
        im -= mean[:, None, None] if mean.ndim == 1 and is_color else mean
    return im


@api
def load_and_transform(
    filename: str | os.PathLike[str],
    resize_size: int,
    crop_size: int,
    is_train: bool,
    is_color: bool = True,
    mean: Any = None,
) -> np.ndarray:
    """`load_image`, then `simple_transform`."""
    image = load_image(filename, is_color)
    return simple_transform(image, resize_size, crop_size, is_train, is_color, mean)
