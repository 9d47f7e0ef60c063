"""Dygraph's standard layers. Outside dygraph they add their ops to the default program."""

from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.dygraph.nn._dense import (
    BilinearTensorProduct,
    Dropout,
    Embedding,
    GRUUnit,
    Linear,
    PRelu,
)
from lodflow.fluid.dygraph.nn._images import Conv2D, Conv2DTranspose, Pool2D
from lodflow.fluid.dygraph.nn._losses import NCE, BCELoss, L1Loss, MSELoss, NLLLoss
from lodflow.fluid.dygraph.nn._normalization import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    SpectralNorm,
)

Conv3D = unsupported("dygraph.Conv3D", "convolutions have two dimensions")
Conv3DTranspose = unsupported("dygraph.Conv3DTranspose", "convolutions have two dimensions")
TreeConv = unsupported("dygraph.TreeConv", "it has no op over trees")

__all__ = [
    "NCE",
    "BCELoss",
    "BatchNorm",
    "BilinearTensorProduct",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Dropout",
    "Embedding",
    "GRUUnit",
    "GroupNorm",
    "InstanceNorm",
    "L1Loss",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "NLLLoss",
    "PRelu",
    "Pool2D",
    "SpectralNorm",
    "TreeConv",
]
