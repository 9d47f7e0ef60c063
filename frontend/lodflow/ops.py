"""Operations on tensors. Each runs at once, or is traced under `lodflow.compile`."""

from lodflow_ops import functional
from lodflow_ops.functional import *  # noqa: F403

__all__ = functional.__all__
