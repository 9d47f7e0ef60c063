"""`paddle.reader`: functions that make readers from readers."""

from lodflow._paddle.reader.decorator import *  # noqa: F403
from lodflow._paddle.reader.decorator import __all__  # noqa: F401
