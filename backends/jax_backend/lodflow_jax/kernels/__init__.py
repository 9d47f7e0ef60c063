"""Kernels: `run(call, *inputs, **attrs)` on padded arrays, while a region is traced.

Host numbers arrive as ints or traced scalars. LoDs arrive through tables. A result may have any
padded shape that holds its true shape.
"""
