"""Translations of Fluid's op types, one module a family. `op_table` finds them."""
