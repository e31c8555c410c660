"""Finds the ranks that `mpiexec` or `srun` started, and tells whether a job has one host."""

import os
import re
import socket
from functools import cached_property

import lightning.fabric.plugins.environments as fabric
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from lightning_scalegnn.comm.mpi import library

CHOSEN_BY_USER = "_scalegnn_is_chosen_by_user"  # an attribute of an environment that the Trainer was given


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


class InteractiveSlurm(fabric.SLURMEnvironment):
    """A step that `srun` started inside `salloc`."""

    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning refuses `--ntasks`, but here the tasks have been counted."""


def of_this_job(detected: fabric.ClusterEnvironment | None, world_size: int) -> fabric.ClusterEnvironment | None:
    """`detected`, unless Lightning has overlooked `mpiexec` or `srun`, or has taken the first for the second.

    Args:
        world_size: The Trainer's devices times its nodes.
    """
    name, numbers = type(detected).__name__, library.under_mpiexec()
    if name in ("LightningEnvironment", "SLURMEnvironment", "MPIEnvironment") and numbers and numbers[1] > 1:
        return MpiexecEnvironment(*numbers)
    is_users = getattr(detected, CHOSEN_BY_USER, False)
    if name in ("LightningEnvironment", "MPIEnvironment") and not is_users and _are_ranks_of_srun(world_size):
        return InteractiveSlurm(auto_requeue=False)
    return detected


def _are_ranks_of_srun(world_size: int) -> bool:
    """Lightning ignores all of a job named "interactive" or "bash", as one from `salloc` is.

    That is right for a shell, for independent tasks, and for one task a host that starts its own ranks.
    """
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))
    if os.environ.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        return False
    if tasks < 2 or "SLURM_PTY_PORT" in os.environ or "LOCAL_RANK" in os.environ:
        return False
    return tasks == world_size or (_has_own_gpu() and world_size == int(os.environ.get("SLURM_STEP_NUM_NODES", 1)))


def _has_own_gpu() -> bool:
    return os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2] == "1"


def ranks_on_this_host(environment: fabric.ClusterEnvironment, devices: int) -> int:
    """Under `mpiexec`, or where each of SLURM's tasks sees only its own GPU, the Trainer's `devices` cannot tell."""
    if isinstance(environment, MpiexecEnvironment):
        return environment.local_size
    if type(environment).__name__ in ("SLURMEnvironment", "InteractiveSlurm") and devices == 1 and _has_own_gpu():
        # Such as "4(x2),3".
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_TASKS_PER_NODE"])
        return [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))][environment.node_rank()]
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
