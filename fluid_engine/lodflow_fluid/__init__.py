"""Fluid's engine. Users import `lodflow.fluid`, which is Paddle's API on top of this package.

Each part imports only those below it:

- `execution`, `eager`: running a static program, and running ops at once for dygraph.
- `operators`: the translation of each op type to lodflow's ops.
- `lowering`: the walk over a program's ops that calls those translations.
- `graph`: programs, blocks, ops and variables.
- `op_table`, `formats`: the registry of op types, and Fluid's files as plain records.
"""

from lodflow_fluid import operators  # noqa: F401  (it fills the op table)
from lodflow_fluid.graph import program  # noqa: F401  (it makes the default programs)
