"""Dense layers: activations, arithmetic, products, convolutions, normalization and shapes."""

from lodflow.fluid._exports import export_submodules
from lodflow.fluid.layers.nn._activations import *
from lodflow.fluid.layers.nn._arithmetic import *
from lodflow.fluid.layers.nn._crf_ctc import *
from lodflow.fluid.layers.nn._images import *
from lodflow.fluid.layers.nn._interpolation import *
from lodflow.fluid.layers.nn._lod import *
from lodflow.fluid.layers.nn._lookups import *
from lodflow.fluid.layers.nn._losses import *
from lodflow.fluid.layers.nn._normalization import *
from lodflow.fluid.layers.nn._products import *
from lodflow.fluid.layers.nn._random import *
from lodflow.fluid.layers.nn._reductions import *
from lodflow.fluid.layers.nn._shapes import *
from lodflow.fluid.layers.nn._step_counter import *

export_submodules(__name__)
