"""A plugin whose import kills the process."""

import os

os.abort()
