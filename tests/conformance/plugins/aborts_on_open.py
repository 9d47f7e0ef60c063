"""A backend whose driver kills the process."""

import os

from lodflow_core.backend import BackendInfo, hookimpl


@hookimpl
def lodflow_backend():
    return BackendInfo("driver", "it dies when it is opened", lambda which: os.abort())
