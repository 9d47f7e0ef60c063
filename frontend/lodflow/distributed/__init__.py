"""Data-parallel training: each process, or rank, holds the model and a share of the data.

Start the script with `mpiexec -n N`. Without a launcher it is one rank, and needs no MPI.
"""

from lodflow.distributed.batches import Batches, shard
from lodflow.distributed.checkpoints import load_checkpoint, save_checkpoint
from lodflow.distributed.collectives import all_gather, all_reduce, broadcast
from lodflow.distributed.data_parallel import DataParallel
from lodflow.distributed.ranks import barrier, local_rank, rank, size

__all__ = [
    "Batches",
    "DataParallel",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "load_checkpoint",
    "local_rank",
    "rank",
    "save_checkpoint",
    "shard",
    "size",
]
