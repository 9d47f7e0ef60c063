"""The XLA backend: whole steps compiled through JAX, with sizes rounded up to buckets."""

import lodflow_ops  # noqa: F401 (it defines the ops that have kernels here)
