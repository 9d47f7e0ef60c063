"""Role makers tell fleet which trainer a process is. Here every process is a worker."""

from __future__ import annotations

import os
from collections.abc import Sequence

from lodflow.fluid._trainers import endpoints, trainers
from lodflow.fluid._unsupported import NO_SERVERS, unsupported
from lodflow_core.errors import api

__all__ = [
    "GeneralRoleMaker",
    "MPISymetricRoleMaker",
    "PaddleCloudRoleMaker",
    "Role",
    "RoleMakerBase",
    "UserDefinedCollectiveRoleMaker",
    "UserDefinedRoleMaker",
]

_HOME = "incubate.fleet.base.role_maker"
GeneralRoleMaker = unsupported(f"{_HOME}.GeneralRoleMaker", *NO_SERVERS)
MPISymetricRoleMaker = unsupported(f"{_HOME}.MPISymetricRoleMaker", *NO_SERVERS)
UserDefinedRoleMaker = unsupported(f"{_HOME}.UserDefinedRoleMaker", *NO_SERVERS)


class Role:
    WORKER, SERVER = 1, 2


class RoleMakerBase:
    """The place of this process in its MPI job."""

    def __init__(self) -> None:
        self.generate_role()

    def generate_role(self) -> None:
        self._count, self._current_id = trainers()
        self._worker_endpoints = endpoints(self._count)

    def is_worker(self) -> bool:
        return True

    def is_server(self) -> bool:
        return False

    def is_first_worker(self) -> bool:
        return self._current_id == 0

    def worker_index(self) -> int:
        return self._current_id

    def worker_num(self) -> int:
        return self._count

    def get_trainer_endpoints(self) -> list[str]:
        return self._worker_endpoints

    def get_pserver_endpoints(self) -> list[str]:
        return []


class PaddleCloudRoleMaker(RoleMakerBase):
    """The role that the launcher gave this process."""

    @api
    def __init__(self, is_collective: bool = False) -> None:
        if not is_collective and os.environ.get("TRAINING_ROLE") == "PSERVER":
            unsupported(f"{_HOME}'s role PSERVER", *NO_SERVERS)()
        super().__init__()


class UserDefinedCollectiveRoleMaker(RoleMakerBase):
    """A role that the script states. `fleet.init` checks it against the MPI job."""

    def __init__(self, current_id: int = 0, worker_endpoints: Sequence[str] | None = None) -> None:
        self._current_id, self._worker_endpoints = current_id, list(worker_endpoints or ())
        super().__init__()

    def generate_role(self) -> None:
        self._count = len(self._worker_endpoints)
