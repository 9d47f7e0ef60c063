"""The steps of a pipeline, and the workers that run them."""
