"""The mistake: images are fed as height, width, channels to a network that takes the channels
first.

Before: Fluid 1.8.5 said that the input's channels did not match the filter's, and did not name the
feed.

Now: the error gives the feed's shape beside the declared one.
"""

from pathlib import Path

from lodflow.errors import ShapeError
from lodflow.fluid import layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded, started


def mistake(folder: Path) -> None:
    features = layers.conv2d(layers.data("image", [3, 2, 2]), 1, 2, param_attr=all_ones())
    message = "conv2d ... 'image' is declared with the shape (-1, 3, 2, 2) ... (1, 2, 2, 3)"
    with refused(ShapeError, message):
        started().run(feed={"image": ones(1, 2, 2, 3)}, fetch_list=[features])


def corrected(folder: Path) -> None:
    features = layers.conv2d(layers.data("image", [3, 2, 2]), 1, 2, param_attr=all_ones())
    (result,) = started().run(
        feed={"image": ones(1, 2, 2, 3).transpose(0, 3, 1, 2)}, fetch_list=[features]
    )
    expect_equal(rounded(result), [[[[12]]]])
