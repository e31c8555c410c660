"""Finds the ranks that `mpiexec` started, and tells whether a job has one host."""

import os
import socket
from functools import cached_property

import lightning.fabric.plugins.environments as fabric
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_scalegnn.comm.mpi import library


class MpiexecEnvironment(fabric.ClusterEnvironment):
    """From the launcher's own variables, which are right inside a SLURM allocation too."""

    def __init__(self, rank: int, size: int, local_rank: int, local_size: int) -> None:
        self._rank, self._size, self._local_rank, self.local_size = rank, size, local_rank, local_size

    creates_processes_externally = True

    @staticmethod
    def detect() -> bool:
        return library.under_mpiexec() is not None

    @property
    def main_address(self) -> str:
        return self._meeting[0]

    @property
    def main_port(self) -> int:
        return self._meeting[1]

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        """Exact where ranks are numbered host by host. Lightning needs only that rank 0's is 0."""
        return -(-(self._rank - self._local_rank) // self.local_size)

    def set_world_size(self, size: int) -> None:
        """The launcher has settled it."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has settled it."""

    @cached_property
    def _meeting(self) -> tuple[str, int]:
        if "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ:
            return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            world = library.load().COMM_WORLD
        except ImportError as error:
            raise ImportError(f"Under `mpiexec`, set MASTER_ADDR and MASTER_PORT, or let MPI do it. {error}") from error
        return world.bcast((os.environ.get("MASTER_ADDR", socket.gethostname()), find_free_network_port()))


def of_this_job(detected: fabric.ClusterEnvironment | None) -> fabric.ClusterEnvironment | None:
    """`detected`, unless Lightning has overlooked `mpiexec`, or has taken it for `srun`."""
    is_guess = type(detected).__name__ in ("LightningEnvironment", "SLURMEnvironment", "MPIEnvironment")
    numbers = library.under_mpiexec()
    return MpiexecEnvironment(*numbers) if is_guess and numbers and numbers[1] > 1 else detected


def ranks_on_this_host(environment: fabric.ClusterEnvironment, devices: int) -> int:
    if isinstance(environment, MpiexecEnvironment):
        return environment.local_size
    return int(os.environ.get("LOCAL_WORLD_SIZE", devices)) if environment.creates_processes_externally else devices


def device_of(local_rank: int, devices: list[torch.device]) -> torch.device:
    """Under `mpiexec` the Trainer need not know how many ranks share the CPU, and each may see only its own GPU."""
    if local_rank < len(devices):
        return devices[local_rank]
    if torch.get_device_module(devices[0]).device_count() > 1:
        raise ValueError(
            f"The Trainer has `devices={len(devices)}`, but this is rank {local_rank} of its host. Set `devices` to "
            "the number of ranks on each host."
        )
    return devices[0]
