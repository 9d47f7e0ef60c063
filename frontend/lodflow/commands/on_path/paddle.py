"""Found through `sys.path` by the processes that a script under `lodflow run` spawns."""

import importlib
import sys

from lodflow import fluid

sys.modules["paddle"] = importlib.import_module("lodflow._paddle")
fluid.install()
