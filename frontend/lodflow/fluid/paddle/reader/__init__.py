"""`paddle.reader`: functions that make readers from readers."""

from lodflow.fluid.paddle.reader.decorator import *  # noqa: F403
from lodflow.fluid.paddle.reader.decorator import __all__ as __all__
