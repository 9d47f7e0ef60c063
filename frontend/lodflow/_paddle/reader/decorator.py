"""Reader decorators. A reader is a function of no arguments that returns an iterator."""

from lodflow.fluid._readers.decorators import *  # noqa: F403
from lodflow.fluid._readers.decorators import __all__  # noqa: F401
