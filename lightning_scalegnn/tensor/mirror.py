"""Keeps a copy in step with the tensor that, on one device, it would be a view of.

A tensor and all its views share one list of links. Every write to any of them ends by updating that list.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_scalegnn.comm import Group
from lightning_scalegnn.lazy import Node, all_rows, before_write
from lightning_scalegnn.paging import Paged
from lightning_scalegnn.utils.memory import is_held_elsewhere

_SWEPT_EVERY = 32  # new links. A loop over rows would otherwise update all earlier rows at each write.


class Mirror:
    """A slice of the rows, or a view from the gather tier, cannot share memory with its shard.

    Version counters show which side was written to. They advance alike on all ranks, so `read` may communicate.

    Args:
        shard: It stays deferred, if it is, until one side is written to.
        copy: The user may get views of it, but not the tensor itself, so that `sweep` can tell whether any is left.
        read: Returns the copy's values, given the shard.
        write: Stores the copy's values in the shard, given both.
        group: The ranks that take part in those.
    """

    def __init__(
        self,
        shard: Tensor | Node,
        copy: Tensor,
        read: Callable[[Tensor], Tensor],
        write: Callable[[Tensor, Tensor], object],
        group: Group,
    ) -> None:
        self.shard, self.copy, self._read, self._write, self.group = shard, copy, read, write, group
        self._seen, self._has_gradient = self._versions(), torch.is_grad_enabled()
        self._first_versions = self._seen

    def local_rows(self) -> Tensor:
        return all_rows(self.shard) if isinstance(self.shard, Node) else self.shard

    @property
    def is_cut_off(self) -> bool:
        """Whether the copy was taken under `no_grad` of a tensor that needs a gradient."""
        return not self._has_gradient and self.local_rows().requires_grad

    def connect(self) -> None:
        """After `requires_grad_()`. In torch, an older view then passes its gradient on if either was written to."""
        is_stale = type(self) is Mirror and self._seen != self._first_versions and not self.copy.requires_grad
        if is_stale and self.local_rows().requires_grad:
            with torch.enable_grad():
                self._pass_on(from_shard=True, from_copy=False)
            self._seen = self._versions()

    def update(self) -> bool:
        """Pass on a write, if there was one."""
        if (versions := self._versions()) == self._seen:
            return False
        self._pass_on(versions[0] != self._seen[0], versions[1] != self._seen[1])
        self._seen = self._versions()
        return True

    def is_needed(self) -> bool:
        """Whether this rank still has a view of the copy."""
        return is_held_elsewhere(self.copy.backing if isinstance(self.copy, Paged) else self.copy)

    def replace(self, shard: Tensor, alias: Tensor) -> None:
        """Go on with another tensor that has this shard's memory and version counter."""
        if isinstance(self.shard, Node) and self.shard.value is shard:
            self.shard.value = alias
        elif self.shard is shard:
            self.shard = alias

    def _pass_on(self, from_shard: bool, from_copy: bool) -> None:
        if from_shard and from_copy:
            raise RuntimeError(
                "One call wrote to two views of one sharded tensor, and one of the writes would be lost. "
                "Write to them one after the other."
            )
        shard = self.local_rows()
        if from_copy and any(step == 0 and size > 1 for size, step in zip(shard.shape, shard.stride(), strict=True)):
            raise RuntimeError(
                "This writes to part of an expanded tensor, where more than one element of the written-to tensor "
                "refers to a single memory location. `.clone()` it first."
            )
        if from_copy:
            before_write(shard)
            with _recording(self.copy, shard):
                self._write(shard, self.copy)
                if torch.is_grad_enabled():  # A view's gradient must pass through its source, whose hooks expect it.
                    before_write(self.copy)
                    self.copy.copy_(self._read(shard))
        else:
            before_write(self.copy)
            with _recording(shard, self.copy) if self._has_gradient and not _is_cut_off(shard) else torch.no_grad():
                self.copy.copy_(self._read(shard))

    def _versions(self) -> tuple[int, int]:
        return self.shard.writes if isinstance(self.shard, Node) else self.shard._version, self.copy._version


class Alias(Mirror):
    """After `a.data = b` the two share memory, but each counts only its own writes. This tells the other."""

    def __init__(self, tensor: Tensor, source: Tensor, group: Group) -> None:
        super().__init__(tensor, source, Tensor.detach, Tensor.copy_, group)

    def _pass_on(self, from_shard: bool, from_copy: bool) -> None:
        if from_shard != from_copy:
            torch.autograd.graph.increment_version(self.copy if from_shard else self.local_rows())


def _is_cut_off(tensor: Tensor) -> bool:
    """A view that was taken under `no_grad`. Once its base has been written to, torch refuses to record it."""
    autograd = torch._C._autograd
    return tensor._is_view() and autograd._get_creation_meta(tensor) == autograd.CreationMeta.NO_GRAD_MODE


def _recording(source: Tensor, target: Tensor) -> torch.set_grad_enabled:
    """A write through `.detach()` is made in grad mode too, and may be meant for a parameter or a `no_grad` view."""
    base = target if target._base is None else target._base
    is_recorded = torch.is_grad_enabled() and source.requires_grad
    return torch.set_grad_enabled(is_recorded and not any(t.requires_grad and t.is_leaf for t in (base, target)))


def update(mirrors: list[Mirror]) -> None:
    while sum(mirror.update() for mirror in mirrors):
        pass


def add(mirrors: list[Mirror], new: Mirror) -> None:
    if sum(mirror.group is new.group for mirror in mirrors) % _SWEPT_EVERY == _SWEPT_EVERY - 1:
        _sweep_group(mirrors, new.group)
    mirrors.append(new)


def sweep(mirrors: list[Mirror]) -> None:
    """Drop those whose copy no rank has a view of any more. Collective, as ranks may free things at other times."""
    for group in {id(mirror.group): mirror.group for mirror in mirrors}.values():
        _sweep_group(mirrors, group)


def _sweep_group(mirrors: list[Mirror], group: Group) -> None:
    own = [mirror for mirror in mirrors if mirror.group is group]
    are_held = group.all_reduce_ints([mirror.is_needed() for mirror in own], "max")
    unused = [mirror for mirror, is_held in zip(own, are_held, strict=True) if not is_held]
    mirrors[:] = [mirror for mirror in mirrors if mirror not in unused]
