"""Generated names, such as `fc_0`. Saved parameters are found by them."""

import sys

from lodflow.fluid._names import PaddleModule
from lodflow_fluid import unique_name as _names
from lodflow_fluid.unique_name import (  # noqa: F401
    UniqueNameGenerator,
    generate,
    generate_with_ignorable_key,
    guard,
    switch,
)

__all__ = ["generate", "guard", "switch"]


class _Module(PaddleModule):
    """Forwards `generator`, which `switch` replaces and user code may assign."""

    generator = property(lambda _: _names.generator, lambda _, new: _names.switch(new))


sys.modules[__name__].__class__ = _Module
