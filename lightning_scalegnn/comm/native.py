"""Collectives on a device. Only the back end's own know the network's hierarchy, and they need equal shares."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_scalegnn.comm.channel import as_bytes, packed
from lightning_scalegnn.comm.group import Finish, Group, sum_dtype


class NativeGroup(Group):
    """It pads each rank's rows to the largest share. Host tensors travel as in any group.

    Attributes:
        spans_hosts: Whether some link between hosts would carry a row several times if each rank sent its own.
    """

    spans_hosts = False

    def start_all_gather(self, rows: Tensor, counts: Sequence[int]) -> Finish:
        if rows.is_cpu or max(counts) * rows.shape[1:].numel() == 0:
            return super().start_all_gather(rows, counts)
        self._announce("all-gather")
        padded = rows.new_empty((self.size, max(counts), *rows.shape[1:]))
        own = padded[self._in_handle[self.rank]]  # NCCL then works in place.
        own[: len(rows)] = rows.detach()
        self.ledger.bytes_sent[self.name] += own.nbytes * (self.size - 1)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
        work = self._attempt("all-gather", gather, as_bytes(padded), as_bytes(own), self.handle, async_op=True)

        def finish() -> Tensor:
            self._wait([work], "all-gather")
            if self._needs_no_padding(counts):
                return padded.flatten(0, 1)[: sum(counts)]
            return torch.cat([padded[place, :count] for place, count in zip(self._in_handle, counts, strict=True)])

        return finish

    def start_reduce_scatter(self, rows: Tensor, counts: Sequence[int], dtype: torch.dtype) -> Finish:
        """A native sum rounds at each hop, so it takes 32 bits. Inside a host, 16 bits and a local sum cost less."""
        wide, longest = torch.promote_types(sum_dtype(rows.dtype), sum_dtype(dtype)), max(counts)
        if rows.is_cpu or longest * rows.shape[1:].numel() == 0 or (rows.dtype != wide and not self.spans_hosts):
            return super().start_reduce_scatter(rows, counts, dtype)
        self._announce("reduce-scatter")
        rows = rows.detach()
        if self._needs_no_padding(counts) and counts[-1] == longest:
            padded = packed(rows.to(wide))
        else:
            padded = rows.new_empty(
                (self.size * longest, *rows.shape[1:]), dtype=wide
            )  # The padding's sums are dropped.
            for place, run in zip(self._in_handle, rows.split(list(counts)), strict=True):
                padded[place * longest : place * longest + len(run)] = run
        own = padded.new_empty((longest, *rows.shape[1:]))
        self.ledger.bytes_sent[self.name] += own.nbytes * (self.size - 1)
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        work = self._attempt("reduce-scatter", scatter, own, padded, group=self.handle, async_op=True)

        def finish(_held: Tensor = padded) -> Tensor:
            self._wait([work], "reduce-scatter")
            return own[: counts[self.rank]].to(dtype)

        return finish

    def _needs_no_padding(self, counts: Sequence[int]) -> bool:
        """Except at the very end."""
        return self.members == sorted(self.members) and all(count == max(counts) for count in counts[:-1])
