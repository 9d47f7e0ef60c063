"""Fluid's optimizers, for static programs and for dygraph."""

from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.optimizer._adam import AdamaxOptimizer, AdamOptimizer, LambOptimizer
from lodflow.fluid.optimizer._averages import ExponentialMovingAverage, ModelAverage
from lodflow.fluid.optimizer._base import Optimizer
from lodflow.fluid.optimizer._methods import (
    AdadeltaOptimizer,
    AdagradOptimizer,
    DecayedAdagradOptimizer,
    DpsgdOptimizer,
    FtrlOptimizer,
    LarsMomentumOptimizer,
    MomentumOptimizer,
    RMSPropOptimizer,
    SGDOptimizer,
)
from lodflow.fluid.optimizer._wrappers import LookaheadOptimizer, RecomputeOptimizer

SGD, Momentum, LarsMomentum = SGDOptimizer, MomentumOptimizer, LarsMomentumOptimizer
Adam, Adamax, Lamb = AdamOptimizer, AdamaxOptimizer, LambOptimizer
Adagrad, DecayedAdagrad, Adadelta = AdagradOptimizer, DecayedAdagradOptimizer, AdadeltaOptimizer
RMSProp, Ftrl, Dpsgd = RMSPropOptimizer, FtrlOptimizer, DpsgdOptimizer

DGCMomentumOptimizer = unsupported(
    "optimizer.DGCMomentumOptimizer",
    "it compresses the gradients that several trainers exchange",
    fix="use fluid.optimizer.Momentum.",
)
PipelineOptimizer = unsupported(
    "optimizer.PipelineOptimizer",
    "a program runs on one device",
    fix="call minimize on the optimizer that it wraps.",
)

__all__ = [
    "SGD",
    "Adadelta",
    "AdadeltaOptimizer",
    "Adagrad",
    "AdagradOptimizer",
    "Adam",
    "AdamOptimizer",
    "Adamax",
    "AdamaxOptimizer",
    "DGCMomentumOptimizer",
    "DecayedAdagrad",
    "DecayedAdagradOptimizer",
    "Dpsgd",
    "DpsgdOptimizer",
    "ExponentialMovingAverage",
    "Ftrl",
    "FtrlOptimizer",
    "Lamb",
    "LambOptimizer",
    "LarsMomentum",
    "LarsMomentumOptimizer",
    "LookaheadOptimizer",
    "ModelAverage",
    "Momentum",
    "MomentumOptimizer",
    "Optimizer",
    "PipelineOptimizer",
    "RMSProp",
    "RMSPropOptimizer",
    "RecomputeOptimizer",
    "SGDOptimizer",
]
