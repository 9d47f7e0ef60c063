"""A Fluid program: blocks of ops over named, mutable variables."""
