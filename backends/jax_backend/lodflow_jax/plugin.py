"""The entry point of the `jax` backend."""
