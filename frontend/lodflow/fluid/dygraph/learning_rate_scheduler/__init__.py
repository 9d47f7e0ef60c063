"""Learning rates that change, for dygraph."""

from lodflow.fluid.dygraph.learning_rate_scheduler._by_epoch import (
    LambdaDecay,
    MultiStepDecay,
    ReduceLROnPlateau,
    StepDecay,
)
from lodflow.fluid.dygraph.learning_rate_scheduler._by_step import (
    CosineDecay,
    ExponentialDecay,
    InverseTimeDecay,
    LearningRateDecay,
    LinearLrWarmup,
    NaturalExpDecay,
    NoamDecay,
    PiecewiseDecay,
    PolynomialDecay,
)

__all__ = [
    "CosineDecay",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LambdaDecay",
    "LearningRateDecay",
    "LinearLrWarmup",
    "MultiStepDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "PiecewiseDecay",
    "PolynomialDecay",
    "ReduceLROnPlateau",
    "StepDecay",
]
