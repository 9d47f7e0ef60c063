"""The Python 3.7 environment that Fluid programs were written for, as `lodflow run` gives it."""

from __future__ import annotations

import functools
import logging
import sys

from lodflow._old_environment import extra, libraries, protobuf_modules, standard_library
from lodflow._old_environment.import_hook import after_import


@functools.cache
def restore() -> None:
    """Bring back, in this process, what Python and the libraries beside Paddle have dropped."""
    standard_library.restore()
    after_import(libraries.RESTORERS)
    sys.meta_path.insert(0, protobuf_modules.Finder())
    extra.name_in_errors()
    # Many programs log everything at DEBUG, at which these compilers print thousands of lines.
    for compiler in map(logging.getLogger, ("numba", "jax")):
        compiler.setLevel(compiler.level or logging.WARNING)
