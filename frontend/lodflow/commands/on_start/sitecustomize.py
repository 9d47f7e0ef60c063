"""Run by each Python that a script under `lodflow run` starts, which finds it on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))

# Another installation of Python may have no lodflow, or the real Paddle.
if os.environ.get("LODFLOW_RUN_PREFIX") == sys.prefix:
    from lodflow import _old_environment

    _old_environment.restore()
    sys.path.insert(0, os.path.join(os.path.dirname(_here), "on_path"))
