"""A backend for lodflow with only the primitives. lodflow finds it by its entry point."""
