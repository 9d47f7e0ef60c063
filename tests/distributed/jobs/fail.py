"""Goes wrong in the way that is named."""

import multiprocessing
import os
import signal
import sys
import time

way = sys.argv[1]
if way == "absent" and "1" in map(os.environ.get, ("PMI_RANK", "PMIX_RANK")):
    sys.exit("no such module here")

from lodflow import distributed  # noqa: E402

is_culprit = distributed.rank() == 1
if way == "everywhere" or (way == "raises" and is_culprit):
    raise KeyError("the user's own mistake")
if way == "raises":
    time.sleep(3600)  # busy, and not in a collective
if way == "leaves" and is_culprit:
    sys.exit()
if way == "killed":
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,)).start()
    distributed.barrier()
    if is_culprit:
        os.kill(os.getpid(), signal.SIGKILL)
distributed.barrier()
