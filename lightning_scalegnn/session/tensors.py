"""With `shard_tensors=True`, a batch's plain tensors are split, and so are the module's buffers during a step.

The module keeps its whole buffers, so checkpoints and hooks see those.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_scalegnn.batch.aliases import Memories, Original
from lightning_scalegnn.batch.frames import has_sharded_form
from lightning_scalegnn.batch.tensors import is_long, layouts_of, long_dim, split, split_frame
from lightning_scalegnn.comm import Grid
from lightning_scalegnn.tensor import Layout, ShardedTensor, whole
from lightning_scalegnn.utils import nested
from lightning_scalegnn.utils.heap import Heap

_HOLES = 128 << 20


class _Buffer(NamedTuple):
    owner: nn.Module
    name: str
    whole: Tensor


class PlainTensors:
    """Lasts for one run."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._heap = module, Heap()
        self._layouts: dict[int, Layout] = {}  # of the current batch
        self._shards: dict[str, tuple[_Buffer, ShardedTensor]] = {}  # of the current step, by their state's key
        self._of_batch: dict[str, Tensor] = {}  # its tensors that a step can still reach whole
        self._links: list[tuple[ShardedTensor, Original]] = []  # of those that are split

    def forget(self) -> None:
        self._layouts, self._shards = {}, {}
        self._of_batch, self._links = {}, []

    def sharded(self, batch: object, grid: Grid) -> tuple[object, bool]:
        """With whether anything is split."""
        found = list(nested.leaves(batch, _is_leaf))
        leaves = [leaf for _, leaf in found if isinstance(leaf, Tensor)]
        names = {id(leaf): name for name, leaf in found if name}
        own = {f"{id(t)}.{names.get(id(t), '')}": t for t in leaves if long_dim(t) is not None}
        frames = [len(leaf) for _, leaf in found if not isinstance(leaf, Tensor) and is_long(len(leaf))]
        buffers = self._long_buffers(grid.device)
        if not own and not buffers and not frames:
            return batch, False
        if grid.device.type == "cpu":  # Split, a step's tensors are small enough for the heap.
            self._heap.trim_if_grown(_HOLES)
        layouts = self._layouts = layouts_of(own | {key: buffer.whole for key, buffer in buffers.items()}, grid, frames)
        shards = {id(tensor): split(tensor, layouts) for tensor in own.values() if tensor.device == grid.device}
        self._link(
            {
                f"the batch's tensor `{names.get(id(tensor), number)}`": tensor
                for number, tensor in enumerate(leaves)
                if tensor.device == grid.device
            },
            shards,
        )

        def placed(tensor: Any) -> object:
            """Lightning would copy a tensor to the device once for each place that it has in the batch."""
            if not isinstance(tensor, Tensor):
                return split_frame(tensor, layouts[len(tensor)]) if is_long(len(tensor)) else tensor
            if id(tensor) in shards:
                return shards[id(tensor)]
            return tensor if long_dim(tensor) is None else split(tensor, layouts)

        return nested.mapped(batch, _is_leaf, placed), True

    def _link(self, tensors: dict[str, Tensor], shards: dict[int, ShardedTensor]) -> None:
        """Only a tensor that shares memory with another needs its writes gathered."""
        of_module = self._of_module()
        memories = Memories(tensors | of_module)
        for name, tensor in {id(tensor): (name, tensor) for name, tensor in tensors.items()}.values():
            if id(tensor) not in shards:
                self._of_batch[name] = tensor
                continue
            aliases = memories.aliases_of(tensor) | {key: kept for key, kept in of_module.items() if kept is tensor}
            if aliases and not tensor.is_inference():
                link = Original(name, tensor, shards[id(tensor)])
                link.watch(aliases)
                self._of_batch[name] = tensor
                self._links.append((shards[id(tensor)], link))

    def _of_module(self) -> dict[str, Tensor]:
        return {
            f"`self.{path}.{name}`" if path else f"`self.{name}`": value
            for path, owner in self._module.named_modules()
            for name, value in chain(owner._buffers.items(), vars(owner).items())
            if type(value) is Tensor
        }

    @contextmanager
    def step(self) -> Iterator[None]:
        """The buffers are split only now, since a hook may have changed them after the batch came."""
        self._shards, layouts = {}, list(self._layouts.values())
        if not layouts:
            yield
            return
        grid = layouts[0].grid
        memories = Memories(self._of_batch | self._of_module())
        links = list(self._links)
        for key, buffer in self._long_buffers(grid.device).items():
            if max(buffer.whole.shape) in self._layouts:
                shard, link = _mirrored(key, buffer.whole, self._layouts, grid)
                link.watch(memories.aliases_of(buffer.whole))
                shard.cache.keep_only_for(layouts)
                self._shards[key] = buffer, shard
                links.append((shard, link))
        with self.in_place_of_buffers():
            yield
            for shard, link in links:
                shard.to_local()  # It passes on the step's last writes.
                link.update()
                link.require_no_unseen_write()

    @contextmanager
    def in_place_of_buffers(self) -> Iterator[None]:
        """Also around backward, which may run a checkpointed part again."""
        swapped = [(b, shard) for b, shard in self._shards.values() if b.owner._buffers.get(b.name) is b.whole]
        if not self._layouts:
            yield
            return
        before = [(shard.mirrors, shard.shape, shard.stride()) for _, shard in swapped]
        for buffer, shard in swapped:
            buffer.owner._buffers[buffer.name] = shard
        try:
            with self._module.register_state_dict_post_hook(partial(self._with_whole_buffers)):  # It sets an attribute.
                yield
        finally:
            for buffer, shard in swapped:
                if buffer.owner._buffers.get(buffer.name) is shard:
                    buffer.owner._buffers[buffer.name] = buffer.whole
        for (buffer, shard), (mirrors, shape, stride) in zip(swapped, before, strict=True):
            # A mirror passes on writes, but not `.data =`, `t_()` or a gradient.
            if shard.mirrors is not mirrors or (shard.shape, shard.stride()) != (shape, stride):
                buffer.whole.data = whole(shard).detach()
            if shard.requires_grad and shard.is_leaf:
                grad = shard.grad
                buffer.whole.requires_grad_().grad = whole(grad) if isinstance(grad, ShardedTensor) else grad
        for owner in self._module.modules():  # The step may have assigned to a buffer.
            for name, tensor in list(owner._buffers.items()):
                if type(tensor) is ShardedTensor:
                    owner._buffers[name] = whole(tensor)

    def _with_whole_buffers(self, _: nn.Module, state: dict[str, Tensor], prefix: str, __: object) -> None:
        for key, (buffer, shard) in self._shards.items():
            if prefix + key in state and buffer.owner._buffers.get(buffer.name) is shard:
                state[prefix + key] = buffer.whole.detach()

    def _long_buffers(self, device: torch.device) -> dict[str, _Buffer]:
        return {
            f"{path}.{name}".lstrip("."): _Buffer(owner, name, tensor)
            for path, owner in self._module.named_modules()
            if not hasattr(owner, "running_mean")  # A norm's are over features.
            for name, tensor in owner._buffers.items()
            if tensor is not None and long_dim(tensor) is not None and not tensor.requires_grad
            if tensor.device == device and not tensor.is_inference()
        }


def _is_leaf(value: object) -> bool:
    return isinstance(value, Tensor) or has_sharded_form(value)


def _mirrored(key: str, buffer: Tensor, layouts: dict[int, Layout], grid: Grid) -> tuple[ShardedTensor, Original]:
    """A write to either reaches the other. While the values stay, so does the shard, with its routes."""
    # The link holds the buffer and its memory, so no other tensor gets them.
    memory = id(buffer), buffer.data_ptr(), buffer.shape, buffer.stride(), buffer._version
    kept: list[tuple[ShardedTensor, Original]] = grid.memo.get(("buffer", memory, layouts[max(buffer.shape)]), list)
    if not kept or not kept[0][1].has_known_values():
        with torch.inference_mode(False):
            shard = split(buffer, layouts)
            kept[:] = [(shard, Original(f"the buffer `{key}`", buffer, shard))]
    return kept[0]
