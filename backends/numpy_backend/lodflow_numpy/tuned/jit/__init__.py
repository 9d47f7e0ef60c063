"""What the kernels are written with: pointers and explicit vectors inside Numba functions.

Everything that is inlined into kernels of more than one file belongs in this package, because its
source is part of every kernel's cache key.
"""
