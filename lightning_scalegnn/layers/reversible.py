"""`GroupAddRev` on sharded tensors. PyG's frees its input's storage and later refills it, which a shard has not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GroupAddRev

from lightning_scalegnn.tensor import CacheKey, ShardedTensor
from lightning_scalegnn.tensor.rules.registry import sharded

Map = Callable[..., Tensor]


@dataclass
class _Output:
    """What a block's backward starts from. The next block drops it, and its own backward puts it back."""

    value: ShardedTensor | None = None
    version: int = 0

    def keep(self, value: Tensor) -> None:
        self.value, self.version = sharded(value.detach()), value._version


_OUTPUT = CacheKey[_Output]()


def apply(layer: GroupAddRev, plain: Callable[..., object], args: tuple[Any, ...], forth: Map, back: Map) -> object:
    """In place of `_fn_apply`."""
    if layer.disable or not any(isinstance(arg, ShardedTensor) for arg in args):
        return plain(args, forth, back)
    x, *others = args
    floats = [at for at, arg in enumerate(others) if isinstance(arg, Tensor) and arg.is_floating_point()]
    learnt = [at for at in floats if others[at].requires_grad]
    weights = [weight for weight in layer.parameters() if weight.requires_grad]
    if not isinstance(x, ShardedTensor) or not torch.is_grad_enabled() or not (x.requires_grad or learnt or weights):
        return forth(*args)
    earlier, own = x.recall(_OUTPUT), _Output()
    block = _Block(forth, back, others, learnt, weights, earlier, own, layer.num_bwd_passes)
    out = _Reversible.apply(block, x, *(others[at] for at in learnt), *weights)
    own.keep(out)
    out.current_cache().put(_OUTPUT, own)
    if earlier is not None:
        earlier.value = None
    return out


@dataclass
class _Block:
    forth: Map
    back: Map
    others: list[Any]  # the arguments after the first
    learnt: list[int]  # which of those need a gradient
    weights: list[Tensor]
    earlier: _Output | None  # of the block that made the input
    own: _Output
    passes: int  # backward passes that are left


class _Reversible(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: _Block, x: Tensor, *_: Tensor) -> Tensor:
        ctx.block = block
        return block.forth(x, *block.others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        block: _Block = ctx.block
        if (out := block.own.value) is None or out._version != block.own.version:
            raise RuntimeError(
                "A `GroupAddRev` cannot work its input out again: its output has been written to, or has gone into "
                "another block that this backward does not pass, or it has had all of its `num_bwd_passes`. "
                "Change that, or pass `disable=True`."
            )
        block.passes -= 1
        block.own.value = out if block.passes > 0 else None
        with torch.no_grad():
            x = block.back(out, *block.others).detach()
        if block.earlier is not None:
            block.earlier.keep(x)
        others = [arg.detach().requires_grad_() if at in block.learnt else arg for at, arg in enumerate(block.others)]
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_(), *(others[at] for at in block.learnt), *block.weights]
            return None, *torch.autograd.grad(block.forth(inputs[0], *others), inputs, grad, allow_unused=True)
