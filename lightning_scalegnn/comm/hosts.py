"""Which ranks share a host, how much memory each has, and how fast the link between hosts is."""

import os
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.utils.device import identity, own_memory
from lightning_scalegnn.utils.units import parse_bytes

_PROBE_BYTES = 4 << 20


def host_name() -> str:
    """Ranks in different network namespaces stand for different hosts, and must use the link between them."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


@dataclass(frozen=True)
class Hosts:
    """All but `neighbours` is the same on every rank, so that all decide alike."""

    neighbours: list[int]  # the ranks of this host, this one included
    of_rank: list[int]  # each rank's host, named by its first rank
    ranks_per_host: int  # on the fullest host
    cores: int  # of the rank with the fewest
    memory: float  # on its device, of the rank with the least

    @classmethod
    def survey(cls, everyone: Group, device: torch.device) -> "Hosts":
        """Collective."""
        own = own_memory(device)
        # Ranks with the same holder share that memory. A scheduler may give each rank a limit of its own.
        holder, memory = (_control_group(), _host_memory()) if own is None else (identity(device), own)
        stated = os.environ.get("SCALEGNN_MEMORY")
        reports = everyone.all_gather_object((host_name(), holder, memory, torch.get_num_threads(), stated))
        hosts = [host for host, *_ in reports]
        sharers = Counter((host, holder) for host, holder, *_ in reports)
        memory = min(
            parse_bytes("SCALEGNN_MEMORY", stated) if stated else memory / sharers[host, holder]
            for host, holder, memory, _, stated in reports
        )
        neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[everyone.rank]]
        firsts = {host: rank for rank, host in reversed(list(enumerate(hosts)))}
        cores = min(cores for *_, cores, _ in reports)
        return cls(neighbours, [firsts[host] for host in hosts], max(Counter(hosts).values()), cores, memory)

    @property
    def by_host(self) -> list[int]:
        """All ranks, with those of a host together, and rank 0 first."""
        return sorted(range(len(self.of_rank)), key=self.of_rank.__getitem__)

    def measure_bandwidth(self, everyone: Group, device: torch.device) -> float:
        """The bytes a second that leave the slowest host while each rank sends to one of the next. Collective."""
        place, size = self.by_host.index(everyone.rank), everyone.size
        partners = (self.by_host[(place + shift) % size] for shift in (self.ranks_per_host, -self.ranks_per_host))
        sent, received = ([_PROBE_BYTES * (rank == partner) for rank in range(size)] for partner in partners)
        probe = torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device=device)
        # `item` waits for a GPU too.
        seconds = everyone.least_seconds(lambda: everyone.all_to_all(probe, sent, received)[-1].item())
        return self.ranks_per_host * _PROBE_BYTES / seconds


def spare_memory(ranks: int, pinned: float) -> float:
    """The host's unused memory, for each of its `ranks`. What each has `pinned` already counts as unused."""
    own = psutil.Process().memory_info()
    private = own.rss - getattr(own, "shared", 0)
    return max(0, min(psutil.virtual_memory().available / ranks + pinned, _host_memory() / ranks - private))


def _host_memory() -> float:
    """The host's memory, or the tightest limit that a container or a scheduler puts on this process."""
    return min([psutil.virtual_memory().total, *_limits().values()])


def _control_group() -> str:
    """The group whose limit binds, if any does."""
    limits = _limits()
    return min(limits, key=limits.__getitem__, default="")


def _limits() -> dict[str, int]:
    limits, total = {}, psutil.virtual_memory().total
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            for group in (Path(path), *Path(path).parents):
                file = f"/sys/fs/cgroup/{controllers}{group}/memory.{'limit_in_bytes' if controllers else 'max'}"
                with suppress(OSError, ValueError):  # "max" is no limit
                    limits[file] = int(Path(file).read_text())
    return {file: limit for file, limit in limits.items() if limit < total}
