"""Losses."""

from lodflow.fluid._exports import export_submodules
from lodflow.fluid.layers.loss._dense import *
from lodflow.fluid.layers.loss._sampled import *
from lodflow.fluid.layers.loss._sequences import *

export_submodules(__name__)
