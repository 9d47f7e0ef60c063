"""The XLA backend: whole steps compiled through JAX, with sizes rounded up to buckets."""
