"""Every op's definition, and the functions that check arguments and call them."""

# ruff: noqa: F401
from lodflow_core.ops import updates
from lodflow_core.ops.activations import (
    gelu,
    layer_norm,
    leaky_relu,
    log_softmax,
    relu,
    silu,
    softmax,
    softplus,
)
from lodflow_core.ops.attending import attention
from lodflow_core.ops.beams import beam_backtrace, beam_step
from lodflow_core.ops.convolutions import conv2d, conv2d_transpose
from lodflow_core.ops.creation import (
    arange,
    dropout,
    full,
    ones,
    ones_like,
    random_normal,
    random_uniform,
    zeros,
    zeros_like,
)
from lodflow_core.ops.crf import crf_decode, crf_loss
from lodflow_core.ops.ctc import ctc_greedy_decode, ctc_loss
from lodflow_core.ops.distances import edit_distance
from lodflow_core.ops.elementwise import (
    abs,
    add,
    cast,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    remainder,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from lodflow_core.ops.indexing import embedding, gather, gather_along, getitem, one_hot, scatter_add
from lodflow_core.ops.inputs import (
    as_lod,
    lod_of,
    operand,
    require_float,
    require_integer,
    stop_gradient,
    to_host,
    with_lod,
)
from lodflow_core.ops.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from lodflow_core.ops.normalising import batch_norm
from lodflow_core.ops.patches import im2sequence
from lodflow_core.ops.pooling import adaptive_pool2d, pool2d
from lodflow_core.ops.products import linear, matmul
from lodflow_core.ops.recurrent import gru, lstm
from lodflow_core.ops.recurrent_variants import classic_gru, peephole_lstm
from lodflow_core.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    argsort,
    cumsum,
    logsumexp,
    max,
    mean,
    min,
    sum,
    top_k,
)
from lodflow_core.ops.searching import beam_search
from lodflow_core.ops.segments import sequence_pool, sequence_softmax
from lodflow_core.ops.sequences import (
    sequence_concat,
    sequence_conv,
    sequence_expand,
    sequence_filter,
    sequence_lengths,
    sequence_mask,
    sequence_pad,
    sequence_positions,
    sequence_repeat,
    sequence_reverse,
    sequence_slice,
    sequence_unpad,
)
from lodflow_core.ops.shapes import (
    broadcast_to,
    concat,
    reshape,
    split,
    squeeze,
    stack,
    sum_to,
    transpose,
    unsqueeze,
)
