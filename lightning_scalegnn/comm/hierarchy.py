"""Collectives in two levels, so that what a host's ranks have in common crosses the link between hosts once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.group import Finish, Group, Reduction, sum_dtype
from lightning_scalegnn.utils.device import using
from lightning_scalegnn.utils.prefetch import worker_named

_STAGE_BYTES = 4 << 20  # One piece crosses the link while the next is summed inside the host.
_PROBE_BYTES = 2 << 20


def by_host(teams: np.ndarray, hosts: Sequence[int]) -> np.ndarray | None:
    """`teams` as `[team, host, member]`, if each has several members on each of several hosts, equally many."""
    places = np.asarray(hosts)[teams]
    count = len(set(places[0].tolist()))
    if not 1 < count < teams.shape[1] or teams.shape[1] % count:
        return None
    places = places.reshape(len(teams), count, -1)
    is_regular = (places == places[:, :, :1]).all() and (np.diff(places[:, :, 0]) != 0).all()
    return teams.reshape(places.shape) if is_regular else None


class TwoLevelGroup(Group):
    """Member `h * inside.size + i` is rank i of its host, and rank h among those with that place on their hosts.

    Attributes:
        is_threaded: Whether an all-reduce runs in a thread. Nothing else may then use the two levels.
    """

    inside: Group
    across: Group
    is_threaded = False

    def start_all_gather(self, rows: Tensor, counts: Sequence[int]) -> Finish:
        joined = kernels.empty((sum(counts), *rows.shape[1:]), rows.dtype, rows.device)
        runs, size, place = joined.split(list(counts)), self.inside.size, self.inside.rank
        own = runs[self.rank].copy_(rows.detach())
        crossed = self.across.start_exchange([own] * self.across.size, runs[place::size], "all-gather")

        def finish() -> Tensor:
            crossed()
            for start in range(0, self.size, size):
                self.inside.start_exchange([runs[start + place]] * size, runs[start : start + size], "all-gather")()
            return joined

        return finish

    def start_reduce_scatter(self, rows: Tensor, counts: Sequence[int], dtype: torch.dtype) -> Finish:
        """Each level rounds once, so that the link between hosts carries no wider values than `rows`."""
        by_place = np.reshape(counts, (self.across.size, -1))
        blocks = zip(rows.split(by_place.sum(1).tolist()), by_place.tolist(), strict=True)
        sums = torch.cat([self.inside.start_reduce_scatter(block, runs, rows.dtype)() for block, runs in blocks])
        return self.across.start_reduce_scatter(sums, by_place[:, self.inside.rank].tolist(), dtype)

    def start_all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Callable[[], None]:
        if op != "sum" or tensor.numel() < self.size:
            return super().start_all_reduce(tensor, op)
        if self.is_threaded:
            return worker_named("gradients").submit(self._sum, tensor).result
        self._sum(tensor)
        return lambda: None

    def _sum(self, tensor: Tensor) -> None:
        inside, started = self.inside, []
        with torch.no_grad(), using(tensor.device):
            for piece in tensor.view(-1).split(max(self.size, _STAGE_BYTES // tensor.itemsize)):
                runs = piece.tensor_split(inside.size)
                own = inside.start_reduce_scatter(piece, list(map(len, runs)), sum_dtype(piece.dtype))()
                started.append((runs, own, self.across.start_all_reduce(own)))
            for runs, own, crossed in started:
                crossed()
                inside.start_exchange([runs[inside.rank].copy_(own)] * inside.size, runs, "all-reduce")()


def is_faster(group: TwoLevelGroup, device: torch.device) -> bool:
    """Whether two levels sum faster than one. Collective, and all ranks agree."""
    probe = torch.zeros(_PROBE_BYTES // 4, device=device)
    two_levels = group.least_seconds(lambda: group.start_all_reduce(probe)())
    return two_levels < group.least_seconds(lambda: Group.start_all_reduce(group, probe)())
