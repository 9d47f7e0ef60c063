"""Dygraph's runtime: variables that hold values, the tracer that runs ops, and gradients."""
