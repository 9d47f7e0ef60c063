"""Loops, branches, tensor arrays and the builders of step-by-step RNNs."""

from lodflow.fluid._exports import export_submodules
from lodflow.fluid.layers.control_flow._arrays import *
from lodflow.fluid.layers.control_flow._arrays import (
    array_to_lod_tensor,
    lod_rank_table,
    lod_tensor_to_array,
    max_sequence_len,
    shrink_memory,
)
from lodflow.fluid.layers.control_flow._branches import *
from lodflow.fluid.layers.control_flow._branches import (
    merge_lod_tensor,
    select_input,
    split_lod_tensor,
)
from lodflow.fluid.layers.control_flow._conditions import *
from lodflow.fluid.layers.control_flow._loops import *
from lodflow.fluid.layers.control_flow._print import *
from lodflow.fluid.layers.control_flow._rnn_builders import *

export_submodules(__name__)
