"""Functions on nested lists, tuples and dicts of variables."""

from lodflow.fluid._nests import (  # noqa: F401
    assert_same_structure,
    convert_to_list,
    flatten,
    is_sequence,
    map_structure,
    pack_sequence_as,
)
