"""Reading paths and writing files atomically, for every package that stores something."""

from lodflow_core.files.atomic import Outputs, fingerprint, settled, system_errors
from lodflow_core.files.notices import DataWarning, warn
from lodflow_core.files.paths import (
    as_path,
    check_still_whole,
    damaged,
    existing_file,
    first_bytes,
    map_file,
)

__all__ = [
    "DataWarning",
    "Outputs",
    "as_path",
    "check_still_whole",
    "damaged",
    "existing_file",
    "fingerprint",
    "first_bytes",
    "map_file",
    "settled",
    "system_errors",
    "warn",
]
