"""Recurrent layers, cells and decoders."""

from lodflow.fluid._exports import export_submodules
from lodflow.fluid.layers.rnn._beam_search import *
from lodflow.fluid.layers.rnn._beam_search_decoder import *
from lodflow.fluid.layers.rnn._cells import *
from lodflow.fluid.layers.rnn._decoders import *
from lodflow.fluid.layers.rnn._recurrent import *

export_submodules(__name__)
