"""The open files that a rank needs. Each Gloo group has a socket for each of its other members."""

import os
import resource
from functools import cache

import psutil

_OF_GROUP = 4  # beside those sockets
_GROUPS = 16  # the most that a job makes, with all its grids and levels
_SPARE = 64  # for the user's own files, logs and checkpoints


def needed(world_size: int, ranks_on_host: int) -> int:
    """An upper bound for any grid, which rank 0 comes closest to.

    It holds the store, with two connections from each rank. Three groups span all ranks: the default one, this
    package's, and the sampler's. A replica with the group across replicas, and the axes of the training and evaluation
    grids, add less than two more. The ranks of a host open each other's shared memory.
    """
    return 7 * world_size + ranks_on_host + _GROUPS * _OF_GROUP


def make_room(world_size: int, ranks_on_host: int) -> None:
    """Raise the soft limit on open files, or say that the hard one is too low."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _open_before(os.getpid()) + needed(world_size, ranks_on_host) + _SPARE
    if hard != resource.RLIM_INFINITY and hard < wanted:
        raise OSError(
            f"A job of {world_size:,} ranks needs up to {wanted:,} open files in each, but the hard limit is {hard:,}. "
            f"Start it with `ulimit -n {wanted}` or more, which may take your administrator's help."
        )
    if soft != resource.RLIM_INFINITY and soft < 2 * wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * wanted if hard < 0 else min(2 * wanted, hard), hard))


@cache
def _open_before(process: int) -> int:
    """The first run, since a later one finds the job's own sockets open."""
    return psutil.Process(process).num_fds()
