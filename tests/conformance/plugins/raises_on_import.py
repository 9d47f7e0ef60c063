"""A plugin whose import fails."""

raise ImportError("libmissing.so cannot be opened")
