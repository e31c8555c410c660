"""One short run of a plain model and a step function, on a forked rank, and everything that it computed."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.checking.recording import Recording, compare_calls, prepare_fork, tensors_in
from lightning_scalegnn.checking.report import Axes
from lightning_scalegnn.loaders.drop_in import DropInLoader
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.strategy import ScaleGNNFabricStrategy

Step = Callable[[Any, Any], Any]  # from a model and a batch to the loss, or to a tuple that starts with it
_LEARNING_RATE = 1e-3  # With SGD, which does not blow rounding noise up into different weights.


def record_loop(module: nn.Module, data: object, step: Step, grid: Axes | None, steps: int) -> Recording:
    """Train for some steps, then take as many in `eval` mode. This changes its arguments and the process.

    Args:
        data: A loader, a list of batches, or a graph.
        grid: `None` for plain Fabric.
    """
    prepare_fork(module)
    Fabric.seed_everything(0, verbose=False)
    strategy = "auto" if grid is None else ScaleGNNFabricStrategy(grid)
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=math.prod(grid or ()))
    fabric.launch()
    if isinstance(strategy, ScaleGNNFabricStrategy):
        compare_calls(strategy._world)
    model, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), _LEARNING_RATE))
    loader = _set_up(fabric, data, is_plain=grid is None)
    recording = Recording()

    model.train()
    for number, batch in enumerate(itertools.islice(_cycled(loader), steps), 1):
        loss = _loss_in(step(model, batch))
        recording.keep("losses", f"step {number}", loss)
        optimizer.zero_grad()
        fabric.backward(loss)
        for name, parameter in module.named_parameters():
            if not is_lazy(parameter) and parameter.grad is not None:
                recording.keep("gradients", f"{name}, step {number}", parameter.grad)
        optimizer.step()

    model.eval()  # Gradients stay on, since a step may take its own.
    for number, batch in enumerate(itertools.islice(loader(), steps), 1):
        for name, tensor in tensors_in(step(model, batch), f"batch {number}"):
            recording.keep("predictions", name, tensor)
    for name, tensor in tensors_in(module.state_dict(), ""):
        recording.keep("weights", name, tensor)
    if isinstance(strategy, ScaleGNNFabricStrategy):
        recording.note_gathers(strategy._world)
        strategy.teardown()
    return recording


def _set_up(fabric: Fabric, data: Any, is_plain: bool) -> Callable[[], Iterable[object]]:
    """What starts a pass."""
    if isinstance(data, DropInLoader) and data.seed is None:  # Alone it would choose another seed than a run does.
        data.seed = 0
        data._set_seed(0)
    if isinstance(data, Loader | DataLoader):
        loader = data if is_plain else fabric.setup_dataloaders(data)  # type: ignore[arg-type]
        return lambda: loader
    batches = [data] if isinstance(data, Data | HeteroData) else data
    # A step may assign to its batch. Only plain Fabric would hand the next step that same object.
    return lambda: map(fabric.strategy.batch_to_device, map(copy.copy, batches))


def _cycled(start_pass: Callable[[], Iterable[object]]) -> Iterator[object]:
    for _ in itertools.count():
        is_empty = True
        for batch in start_pass():
            is_empty = False
            yield batch
        if is_empty:
            raise ValueError("The data gives no batch. Pass a loader, a list of batches or a graph.")


def _loss_in(result: object) -> Tensor:
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise TypeError(
            f"`step` returned {found}, but must return the loss as one number with a gradient, or a tuple that starts "
            "with it. The check runs backward and the optimizer itself."
        )
    return loss
