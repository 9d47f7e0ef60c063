"""lodflow's contracts: tensor, LoD, ops, programs, autodiff, the executor and plugin hooks.

Users import `lodflow`. Backends import `lodflow_core.backend`.
"""

# Tensor's methods reach these modules through the package, since they import Tensor in turn.
from lodflow_core import control, convert, dispatch, display, execution, host, ops

__all__ = ["control", "convert", "dispatch", "display", "execution", "host", "ops"]
