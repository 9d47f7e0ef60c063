"""The protobuf messages of Fluid's files, built in code so that any protobuf version will do."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

DTYPES = {
    0: np.dtype("bool"),
    1: np.dtype("int16"),
    2: np.dtype("int32"),
    3: np.dtype("int64"),
    4: np.dtype("float16"),
    5: np.dtype("float32"),
    6: np.dtype("float64"),
    19: np.dtype("uint64"),
    20: np.dtype("uint8"),
    21: np.dtype("int8"),
}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

KINDS = {
    7: "LOD_TENSOR",
    8: "SELECTED_ROWS",
    9: "FEED_MINIBATCH",
    10: "FETCH_LIST",
    11: "STEP_SCOPES",
    12: "LOD_RANK_TABLE",
    13: "LOD_TENSOR_ARRAY",
    14: "PLACE_LIST",
    15: "READER",
    17: "RAW",
}
KIND_NUMBERS = {kind: number for number, kind in KINDS.items()}

# In the order of their numbers. Each is also the name of the field that holds such a value.
ATTRIBUTE_TYPES = (
    "INT",
    "FLOAT",
    "STRING",
    "INTS",
    "FLOATS",
    "STRINGS",
    "BOOLEAN",
    "BOOLEANS",
    "BLOCK",
    "LONG",
    "BLOCKS",
    "LONGS",
)

# A star marks a repeated field. Enums are read as numbers and text as bytes, since protobuf's
# implementations differ in what they do with an unknown number or with bad UTF-8.
_MESSAGES = {
    "Program": {"blocks": (1, "Block*"), "version": (4, "Version")},
    "Version": {"number": (1, "int64")},
    "Block": {
        "index": (1, "int32"),
        "parent": (2, "int32"),
        "variables": (3, "Variable*"),
        "ops": (4, "Op*"),
    },
    "Variable": {
        "name": (1, "bytes"),
        "type": (2, "Type"),
        "persistable": (3, "bool"),
        "need_check_feed": (4, "bool"),
    },
    "Type": {
        "kind": (1, "int32"),
        "selected_rows": (2, "Tensor"),
        "lod_tensor": (3, "LoDTensor"),
        "tensor_array": (4, "LoDTensor"),
    },
    "LoDTensor": {"tensor": (1, "Tensor"), "lod_level": (2, "int32")},
    "Tensor": {"dtype": (1, "int32"), "dims": (2, "int64*")},
    "Op": {
        "inputs": (1, "Slot*"),
        "outputs": (2, "Slot*"),
        "type": (3, "bytes"),
        "attributes": (4, "Attribute*"),
    },
    "Slot": {"name": (1, "bytes"), "arguments": (2, "bytes*")},
    "Attribute": {
        "name": (1, "bytes"),
        "type": (2, "int32"),
        "INT": (3, "int32"),
        "FLOAT": (4, "float"),
        "STRING": (5, "bytes"),
        "INTS": (6, "int32*"),
        "FLOATS": (7, "float*"),
        "STRINGS": (8, "bytes*"),
        "BOOLEAN": (10, "bool"),
        "BOOLEANS": (11, "bool*"),
        "BLOCK": (12, "int32"),
        "LONG": (13, "int64"),
        "BLOCKS": (14, "int32*"),
        "LONGS": (15, "int64*"),
    },
}


class MalformedError(Exception):
    """Bytes break a format's rules. The reader that knows the file's name reports it."""


@functools.cache
def _classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="fluid.proto", package="fluid", syntax="proto2")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, (number, spelled) in fields.items():
            kind = spelled.rstrip("*")
            label = field.LABEL_OPTIONAL if kind == spelled else field.LABEL_REPEATED
            added = described.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".fluid.{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"fluid.{name}"))
        for name in _MESSAGES
    }


def new_message(name: str) -> Any:
    return _classes()[name]()


def parse_message(name: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _classes()[name].FromString(data)
    except (DecodeError, RecursionError):
        raise MalformedError("its protobuf data breaks off or is garbled") from None


def element_type(tensor: Any) -> np.dtype[Any]:
    """The dtype that a `Tensor` message names."""
    if not tensor.HasField("dtype") or tensor.dtype not in DTYPES:
        raise MalformedError(f"it names no element type that Fluid 1.8 has ({tensor.dtype})")
    return DTYPES[tensor.dtype]
