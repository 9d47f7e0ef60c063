"""Host ops: functions of sizes and LoDs, which never wait for a device."""

from lodflow_core.host.index_maps import spans
from lodflow_core.host.sizes import (
    check_op,
    check_same_lod,
    host_op,
    index_op,
    made_at,
    merge_lods,
    product,
    require,
    require_level,
    size_max,
    size_op,
    stretches_to,
)

__all__ = [
    "check_op",
    "check_same_lod",
    "host_op",
    "index_op",
    "made_at",
    "merge_lods",
    "product",
    "require",
    "require_level",
    "size_max",
    "size_op",
    "spans",
    "stretches_to",
]
