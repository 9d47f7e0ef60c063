"""Rewrite lodflow_fluid/formats/signatures.json. Run it in a Python that has Paddle 1.8.5."""

import json
from pathlib import Path

from paddle.fluid import core
from paddle.fluid.framework import OpProtoHolder

TARGET = Path(__file__).resolve().parents[2] / "fluid_engine/lodflow_fluid/formats/signatures.json"


def signature(op_type, proto):
    defaults = core.get_op_attrs_default_value(op_type.encode())
    attrs = {}
    for attr in proto.attrs:
        if attr.name not in ("op_role", "op_role_var", "op_namescope", "op_callstack", "op_device"):
            kind = attr.DESCRIPTOR.fields_by_name["type"].enum_type.values_by_number[attr.type].name
            attrs[attr.name] = [kind, defaults[attr.name]] if attr.name in defaults else [kind]
    slots = [" ".join(slot.name for slot in side) for side in (proto.inputs, proto.outputs)]
    return [*slots, attrs]


if __name__ == "__main__":
    protos = sorted(OpProtoHolder.instance().op_proto_map.items())
    lines = [f"{json.dumps(name)}: {json.dumps(signature(name, proto))}" for name, proto in protos]
    TARGET.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
