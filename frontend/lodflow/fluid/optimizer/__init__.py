"""Fluid's optimizers, for static programs and for dygraph."""

from lodflow.fluid.optimizer.adam import AdamaxOptimizer, AdamOptimizer, LambOptimizer
from lodflow.fluid.optimizer.averages import ExponentialMovingAverage, ModelAverage
from lodflow.fluid.optimizer.base import Optimizer
from lodflow.fluid.optimizer.methods import (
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
from lodflow.fluid.optimizer.wrappers import LookaheadOptimizer, RecomputeOptimizer
from lodflow.fluid.unsupported import unsupported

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
