"""Layers that make, convert and join tensors."""

from lodflow.fluid._exports import export_submodules
from lodflow.fluid.layers.tensor._creation import *
from lodflow.fluid.layers.tensor._reductions import *
from lodflow.fluid.layers.tensor._shapes import *

export_submodules(__name__)
