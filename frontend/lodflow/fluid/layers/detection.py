"""Fluid's detection layers, none of which is provided. Using one raises an error that says so."""

__all__: list[str] = []
