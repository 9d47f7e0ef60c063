"""The calls of a propeller dataset that depend on Fluid, which is loaded only if it is in use."""

from __future__ import annotations

import sys
from typing import Any

from lodflow_datasets.text.view import FeatureDataset


def start(dataset: FeatureDataset, places: Any) -> Any:
    framework = sys.modules.get("lodflow.fluid.framework")
    is_fluid = framework and (framework.in_dygraph_mode() or "paddle.fluid" in sys.modules)
    if places is None and not is_fluid:
        return dataset._tensors()
    from lodflow.fluid.loading import features

    return features.start(dataset, places)


def placeholders(dataset: FeatureDataset) -> list[Any]:
    from lodflow.fluid.loading import features

    return features.placeholders(dataset)
