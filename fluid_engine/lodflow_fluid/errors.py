"""The one exception that Fluid programs catch as a signal, not as a failure."""


class EOFException(Exception):
    """A reader that feeds the program has no more batches."""

    __module__ = "paddle.fluid.core"
