"""lodflow's contracts: tensor, LoD, program, executor, plugin hooks and errors.

Users import `lodflow`. Other packages import only the declared surface:

- Front ends and op libraries: the modules at this level, and what each folder's `__all__` lists.
- Backends: `backend`, with `compiler` if they compile regions and `collectives` for a transport.
"""

# Imported for their effects: they attach methods to lower layers' classes, or install a hook.
import lodflow_core.base.pickles
import lodflow_core.debug.display
import lodflow_core.debug.nan_check
import lodflow_core.primitives.methods  # noqa: F401
