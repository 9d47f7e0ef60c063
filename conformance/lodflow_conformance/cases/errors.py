"""Bad input. The messages are written out, so they are the same on every backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientError,
    IndexRangeError,
    LoDError,
    ShapeError,
    TraceError,
)
from lodflow_conformance.packed import Packed
from lodflow_conformance.records import ErrorCase

_X = Packed(np.ones((5, 3), np.float32), [[3, 0, 2]])
_IDS = Packed(np.array([1, 0, 2, 7, -1]), [[3, 0, 2]])
_OTHER = Packed(np.ones((5, 3), np.float32), [[2, 1, 2]])
_TABLE = np.ones((7, 3), np.float32)

# Each call is given these four as tensors: x, ids, other and table.
_CALLS: dict[type[lf.LodflowError], dict[str, tuple[Callable[..., Any], str]]] = {
    IndexRangeError: {
        "embedding/id_too_large": (
            lambda x, ids, other, table: ops.embedding(ids, table),
            "embedding: id 7 is outside the table, which has 7 rows. ... "
            "The id is row 3 of ... (sequence 2, position 0).",
        ),
        "embedding/negative_id": (
            lambda x, ids, other, table: ops.embedding(ids, table, padding_id=7),
            "id -1 is outside the table, which has 7 rows ... (sequence 2, position 1)",
        ),
        "embedding/id_beyond_int32": (
            lambda x, ids, other, table: ops.embedding(ids * 2**32, table),
            "id 4294967296 is outside the table ... row 0",
        ),
        "embedding/result_unused": (
            lambda x, ids, other, table: (ops.embedding(ids, table), x)[1],
            "id 7 is outside the table",
        ),
        "embedding/first_of_two_errors": (
            lambda x, ids, other, table: ops.embedding(ids + 8, table) + ops.one_hot(ids, 3),
            "embedding: id 9 is outside the table",
        ),
        "embedding/in_a_scan": (
            lambda x, ids, other, table: ops.scan(
                lambda state, id: (None, ops.embedding(id, table)), ids, None
            ),
            "embedding: id 7 is outside the table, which has 7 rows",
        ),
        "embedding/in_a_loop": (
            lambda x, ids, other, table: ops.while_loop(
                lambda s: s[1] < 99,
                lambda s: (s[0] + 4, s[1] + ops.embedding(s[0], table).sum()),
                (ids.values[0], x.sum()),
            ),
            "embedding: id 9 is outside the table",
        ),
        "embedding/in_a_branch": (
            lambda x, ids, other, table: ops.cond(
                x.sum() > 0, lambda: ops.embedding(ids, table), lambda: x
            ),
            "id 7 is outside the table ... (sequence 2, position 0)",
        ),
        "cross_entropy/label": (
            lambda x, ids, other, table: ops.cross_entropy(x, ids, ignore_index=-1),
            "cross_entropy: label 7 is outside the 3 classes of the logits. ... row 3",
        ),
        "cross_entropy/negative_label": (
            lambda x, ids, other, table: ops.cross_entropy(x, ops.minimum(ids, 2)),
            "label -1 is outside the 3 classes ... row 4",
        ),
        "one_hot/id": (
            lambda x, ids, other, table: ops.one_hot(ids, 2),
            "one_hot: id 2 is outside the 2 classes. ... (sequence 0, position 2)",
        ),
        "gather/beyond_the_rows": (
            lambda x, ids, other, table: ops.gather(x, ops.minimum(ids, 5)),
            "gather: index 5 is outside an axis of size 5.",
        ),
        "gather/uint64_beyond_int64": (
            lambda x, ids, other, table: ops.gather(x, ids.values[4:].astype("uint64")),
            "is outside an axis of size 5.",
        ),
        "gather/too_negative": (
            lambda x, ids, other, table: ops.gather(x, -ids, axis=1),
            "gather: index -7 is outside an axis of size 3.",
        ),
        "gather_along/index": (
            lambda x, ids, other, table: ops.gather_along(x, ops.stack([ids * 0, ids], 1)),
            "gather_along: index 7 is outside an axis of size 3. ... element [3, 1]",
        ),
        "getitem/sequence": (
            lambda x, ids, other, table: x[3],
            "index 3 is out of range for 3 sequences.",
        ),
        "getitem/row": (
            lambda x, ids, other, table: table[-8],
            "index -8 is out of range for 7 elements.",
        ),
        "getitem/too_many": (lambda x, ids, other, table: x[0, 0, 0], "too many indices"),
        "sequence_slice/beyond_the_end": (
            lambda x, ids, other, table: ops.sequence_slice(x, 0, 1),
            "sequence 1 has length 0, so it has no slice of length 1 that starts at 0.",
        ),
        "sequence_repeat/negative": (
            lambda x, ids, other, table: ops.sequence_repeat(x.values, ids),
            "cannot be repeated -1 times",
        ),
        "TensorArray/beyond_the_end": (
            lambda x, ids, other, table: ops.TensorArray([x])[ids.max()],
            "index 7 is out of range for 1 item.",
        ),
        "TensorArray/gap": (
            lambda x, ids, other, table: ops.TensorArray().write(ids.max(), x).concat(),
            "nothing was written at index 0",
        ),
    },
    LoDError: {
        "add/lods_differ": (
            lambda x, ids, other, table: x + other,
            "add: the inputs' LoDs differ: sequence 0 has length 3 in one and 2 in the other",
        ),
        "sequence_pool/no_lod": (
            lambda x, ids, other, table: ops.sequence_pool(table, "sum"),
            "sequence_pool: ... has no LoD",
        ),
        "sequence_softmax/too_shallow": (
            lambda x, ids, other, table: ops.sequence_softmax(x, level=1),
            "has a LoD of 1 level, so there is no level 1",
        ),
        "with_lod/other_rows": (
            lambda x, ids, other, table: ops.with_lod(table, x.lod),
            "the LoD covers 5 rows, but the data has 7",
        ),
        "concat/depths_differ": (
            lambda x, ids, other, table: ops.concat([x, table]),
            "one input has 0 LoD levels and another has 1",
        ),
        "sequence_concat/counts_differ": (
            lambda x, ids, other, table: ops.sequence_concat([x, x[1:]]),
            "one input has 3 sequences and another has 2",
        ),
        "attention/counts_differ": (
            lambda x, ids, other, table: ops.attention(x[1:], other, other),
            "the query has 2 sequences, but the key has 3",
        ),
        "attention/key_and_value_differ": (
            lambda x, ids, other, table: ops.attention(x, x, other),
            "attention (key and value): the inputs' LoDs differ",
        ),
        "scan/inputs_differ": (
            lambda x, ids, other, table: ops.scan(lambda s, item: (s, item), (x, other), None),
            "scan: the inputs' LoDs differ",
        ),
    },
    ShapeError: {
        "add/widths_differ": (
            lambda x, ids, other, table: x + table[0, :2],
            "add: the shapes ... do not fit together",
        ),
        "add/rows_differ": (
            lambda x, ids, other, table: x + table,
            "add: the shapes (5, 3) and (7, 3) do not fit together",
        ),
        "matmul/inner_sizes": (
            lambda x, ids, other, table: x @ table,
            "matmul: the shapes (5, 3) and (7, 3) cannot be multiplied",
        ),
        "reshape/other_count": (
            lambda x, ids, other, table: x.reshape(-1, 2),
            "reshape: the shape (5, 3) cannot become (-1, 2)",
        ),
        "broadcast_to/rows_under_a_lod": (
            lambda x, ids, other, table: ops.broadcast_to(ops.sequence_filter(x, ids > 2), (7, 3)),
            "the shape (1, 3) cannot stretch to (7, 3)",
        ),
        "stack/rows_differ": (
            lambda x, ids, other, table: ops.stack([x, table]),
            "stack: ... has the shape (7, 3), but (5, 3) is needed",
        ),
        "greater/rows_differ": (
            lambda x, ids, other, table: x > table,
            "greater: the shapes (5, 3) and (7, 3) do not fit together",
        ),
        "sequence_pool/empty_value_too_large": (
            lambda x, ids, other, table: ops.sequence_pool(ids, "max", empty_value=[[1], [2]]),
            "empty_value has the shape (2, 1), which cannot stretch to",
        ),
        "random_normal/mean_too_large": (
            lambda x, ids, other, table: ops.random_normal(3, mean=table),
            "mean has the shape ... which cannot stretch to (3,)",
        ),
        "while_loop/number_becomes_a_matrix": (
            lambda x, ids, other, table: ops.while_loop(lambda s: ops.all(s < 2), x.__add__, 0),
            "has the shape () in one place and",
        ),
        "max/nothing": (lambda x, ids, other, table: x[1].max(), "nothing to choose from"),
        "sum/axis": (lambda x, ids, other, table: x.sum(2), "no axis 2 among 2 dimensions"),
        "softmax/one_score_a_row": (
            lambda x, ids, other, table: ops.softmax(x[:, :1]),
            "compared only with itself ... sequence_softmax",
        ),
        "top_k/too_many": (lambda x, ids, other, table: ops.top_k(x, 4), "top_k: k is 4"),
        "sequence_expand/count": (
            lambda x, ids, other, table: ops.sequence_expand(table, x),
            "has the shape (7, 3), but ... has 3 sequences",
        ),
        "sequence_pad/too_short": (
            lambda x, ids, other, table: ops.sequence_pad(x, length=2),
            "length is 2, but a sequence has 3 items",
        ),
        "sequence_unpad/too_long": (
            lambda x, ids, other, table: ops.sequence_unpad(x.values, abs(ids.values)),
            "the lengths need a padded shape of (5, 7), but it is (5, 3)",
        ),
        "gru/initial_state": (
            lambda x, ids, other, table: ops.gru(x, table[:1], initial=table[:, :1]),
            "has the shape (7, 1), but (3, 1) is needed",
        ),
        "attention/heads": (
            lambda x, ids, other, table: ops.attention(x, x, x, heads=2),
            "cannot be cut into 2 heads",
        ),
        "cross_entropy/one_label_a_sequence": (
            lambda x, ids, other, table: ops.cross_entropy(x, ops.sequence_pool(ids, "first")),
            "has the shape (3,), but (5,) is needed",
        ),
        "mse_loss/would_broadcast": (
            lambda x, ids, other, table: ops.mse_loss(x[:, :1], x[:, 0]),
            "mse_loss: ... has the shape",
        ),
        "scan/initial_state": (
            lambda x, ids, other, table: ops.scan(lambda s, item: (s, s), x, table),
            "has the shape (7, 3), but (3, 3) is needed",
        ),
        "cond/many_truth_values": (
            lambda x, ids, other, table: ops.cond(x > 0, lambda: x, lambda: x),
            "the condition has the shape (5, 3), but it must be one truth value",
        ),
    },
    DTypeError: {
        "add/two_float_types": (
            lambda x, ids, other, table: x + x.astype("float64"),
            "one input is float32 and another is float64",
        ),
        "embedding/float_ids": (
            lambda x, ids, other, table: ops.embedding(x, table),
            "must hold integers, not float32",
        ),
        "add/size_beyond_the_type": (
            lambda x, ids, other, table: ids.astype("int8") + 60 * x.shape[0],
            "add: the value 300 cannot be held as int8",
        ),
        "tensor/beyond_int64": (
            lambda x, ids, other, table: lf.tensor([[2**63], [1]]),
            "the value 9223372036854775808 cannot be held as int64",
        ),
        "tensor/masked_array": (
            lambda x, ids, other, table: lf.tensor(np.ma.masked_less([1, 2], 2)),
            "the array has masked values",
        ),
        "linear/ids": (
            lambda x, ids, other, table: ops.linear(ids, table),
            "is int64, but floating-point values are needed",
        ),
        "while_loop/type_changes": (
            lambda x, ids, other, table: ops.while_loop(lambda s: s.sum() < 99, ops.exp, ids),
            "is int64 in one place and float32 in another",
        ),
    },
    ArgumentError: {
        "sequence_pool/mode": (
            lambda x, ids, other, table: ops.sequence_pool(x, "average"),
            "mode is 'average' ... use one of 'sum', 'mean'",
        ),
        "dropout/rate": (lambda x, ids, other, table: ops.dropout(x, 1.5), "rate is 1.5"),
        "sum/flag": (lambda x, ids, other, table: x.sum(0, "no"), "sum: keepdims is 'no'"),
        "attention/scale": (
            lambda x, ids, other, table: ops.attention(x, x, x, scale=table),
            "attention: scale is a tensor",
        ),
        "sequence_slice/start_beyond_64_bits": (
            lambda x, ids, other, table: ops.sequence_slice(x, 2**64),
            "start does not fit in 64 bits",
        ),
        "cumsum/across_sequences": (
            lambda x, ids, other, table: ops.cumsum(ids),
            "runs across all its sequences ... sequence_pad",
        ),
        "beam_search/probabilities": (
            lambda x, ids, other, table: ops.beam_search(
                lambda state, last: (state, ops.softmax(state)),
                table,
                start_id=0,
                end_id=1,
                beam_size=2,
                max_length=3,
            ),
            "scores are probabilities, but their logarithms are needed",
        ),
        "softmax/across_sequences": (
            lambda x, ids, other, table: ops.softmax(x, 0),
            "runs across all its sequences ... sequence_softmax",
        ),
    },
    ArgumentTypeError: {
        "TensorArray/no_list": (
            lambda x, ids, other, table: ops.TensorArray(x),
            "the argument is a Tensor, not a list of tensors",
        ),
        "sum/list_of_tensors": (
            lambda x, ids, other, table: ops.sum([x.sum(), other.sum()]),
            "sum: an input is a list of tensors ... ops.stack",
        ),
        "add/none": (lambda x, ids, other, table: x + None, "an input is None, not a tensor"),
    },
    TraceError: {
        "scan/no_pair": (
            lambda x, ids, other, table: ops.scan(lambda s, item: item, x, None),
            "the step did not return a pair",
        ),
    },
    GradientError: {
        "grad/untracked_source": (
            lambda x, ids, other, table: lf.grad(x.sum(), x),
            "source 0 does not track gradients",
        ),
    },
}

CASES = [
    ErrorCase(name, (_X, _IDS, _OTHER, _TABLE), call, error, message)
    for error, calls in _CALLS.items()
    for name, (call, message) in calls.items()
]
