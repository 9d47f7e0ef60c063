"""Subcommands. Each module has `SUMMARY`, `add_arguments(parser)` and `run(arguments) -> int`."""
