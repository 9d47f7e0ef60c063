"""Saved programs: a traced function and its weights as plain data. See docs/programs.md."""
