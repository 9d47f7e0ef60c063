"""`paddle.dataset.image`."""

import numpy as np
import pytest

from lodflow import errors
from lodflow._paddle.dataset import image


def test_images_are_read_in_bgr_order_and_transformed(tmp_path):
    pillow, path = pytest.importorskip("PIL.Image"), tmp_path / "orange.png"
    pillow.new("RGB", (12, 6), (250, 120, 10)).save(path)
    assert image.load_image(path).tolist() == [[[10, 120, 250]] * 12] * 6
    assert image.load_image_bytes(path.read_bytes(), False).tolist() == [[146] * 12] * 6
    assert image.resize_short(image.load_image(path), 4).shape == (4, 8, 3)
    for is_train in (True, False):
        found = image.load_and_transform(path, 4, 2, is_train, mean=[10, 20, 50])
        assert found.dtype == "float32" and found.tolist() == [[[x] * 2] * 2 for x in (0, 100, 200)]
    assert image.center_crop(np.arange(20).reshape(4, 5), 2).tolist() == [[6, 7], [11, 12]]
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(errors.DataError, match=r"orange\.png cannot be read"):
        image.load_image(path)
