"""The models and optimizers that a plain loop has set up, and the errors for those that it has not."""

import gc
import weakref
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_scalegnn.comm import Group
from lightning_scalegnn.embedding.stepping import parameters_of
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.utils.callsite import users_line

_SET_UP = "Pass it to `fabric.setup` first, as in `model, optimizer = fabric.setup(model, optimizer)`"


class LoopMembers(nn.Module):
    """A session's module. Its children are the loop's models, named `model`, `model_2` and so on."""

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: list[Optimizer] = []
        self._count = 0

    def add_model(self, model: nn.Module) -> None:
        if all(model is not known for known in self.children()):
            self._count += 1
            self.add_module("model" if self._count == 1 else f"model_{self._count}", model)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def drop_abandoned(self, everyone: Group) -> None:
        """Collective. Let go of what any rank's script has let go of, as it does between the runs of a search."""
        if not self._modules:
            return
        models = {name: weakref.ref(model) for name, model in self.named_children()}
        optimizers = list(map(weakref.ref, self.optimizers))
        self._modules.clear()
        self.optimizers.clear()
        gc.collect()
        for name, reference in models.items():
            model = reference()
            if everyone.all_reduce_ints([model is not None], "min")[0]:
                self.add_module(name, model)
        for weak_optimizer in optimizers:
            optimizer = weak_optimizer()
            if everyone.all_reduce_ints([optimizer is not None], "min")[0] and optimizer is not None:
                self.optimizers.append(optimizer)

    def are_evaluating(self) -> bool:
        """Whether gradients are off, or every model is in `eval` mode."""
        if not torch.is_grad_enabled():
            return True
        return bool(self._modules) and not any(model.training for model in self.children())

    def all_parameters(self) -> list[Tensor]:
        """The models', and any others that the optimizers have."""
        found: dict[int, Tensor] = {id(parameter): parameter for parameter in self.parameters()}
        for optimizer in self.optimizers:
            found |= {id(parameter): parameter for parameter in parameters_of(optimizer)}
        return list(found.values())

    def leaves(self) -> list[Tensor]:
        """Those parameters as autograd knows them."""
        return [p.table.local if isinstance(p, TableWeight) else p for p in self.all_parameters() if not is_lazy(p)]

    def require_known_leaves(self, outputs: object) -> None:
        """No rank would get the weights of a parameter that was not set up, and no replica its mean gradient."""
        known = set(map(id, self.leaves()))
        for leaf in _leaves_under(outputs):
            if isinstance(leaf, nn.Parameter) and id(leaf) not in known:
                raise RuntimeError(
                    f"At {users_line()}, backward reaches a parameter of shape {list(leaf.shape)} whose model was not "
                    f"set up, so the ranks would not train it together. {_SET_UP}. If it is not to be trained, call "
                    "`requires_grad_(False)` on it."
                )

    def require_alike_if_unknown(self, layer: nn.Module, replica: Group) -> None:
        """Collective. A layer that was not set up is about to compute this rank's rows of a batch."""
        known = set(map(id, self.all_parameters()))
        own = [p for p in layer.parameters(recurse=False) if id(p) not in known]
        checksum = 0
        for parameter in own:
            if not is_lazy(parameter) and not isinstance(parameter, ShardedTensor):
                values = parameter.detach().to_dense().cpu().flatten().clone().view(torch.uint8)
                checksum = zlib.crc32(values.numpy().data, checksum)
        if own and not replica.agree(checksum):
            raise RuntimeError(
                f"At {users_line()}, a `{type(layer).__name__}` gets a sharded batch, but its model was not set up, "
                f"and each rank has other weights. {_SET_UP}."
            )


def _leaves_under(outputs: object) -> Iterator[Tensor]:
    tensors = outputs if isinstance(outputs, list | tuple) else [outputs]
    locals_ = [tensor.to_local() if isinstance(tensor, ShardedTensor) else tensor for tensor in tensors]
    waiting = [getattr(tensor, "grad_fn", None) for tensor in locals_]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield node.variable
        waiting += [earlier for earlier, _ in node.next_functions]
