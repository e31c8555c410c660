"""One short run of a module, on a forked rank, and everything that it computed."""

import contextlib
import io
import itertools
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import lightning.pytorch
import numpy as np
import pytorch_lightning
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.data.data import BaseData

from lightning_scalegnn.checking.report import QUANTITIES, Axes, GatherSite, Values
from lightning_scalegnn.comm import World
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.strategy import ScaleGNNStrategy
from lightning_scalegnn.strategy.packages import LightningModule, Trainer

_LIGHTNING = ("lightning.", "pytorch_lightning.")


@dataclass
class Recording:
    values: Values = field(default_factory=lambda: {quantity: {} for quantity in QUANTITIES})
    gathers: list[GatherSite] = field(default_factory=list)
    departures: list[str] = field(default_factory=list)  # what it used that plain PyG does not reproduce

    def keep(self, quantity: str, name: str, tensor: Tensor) -> str:
        """Returns the name that the value got."""
        values = self.values[quantity]
        while name in values:  # A step may have several losses or optimizers.
            name += "'"
        values[name] = made_whole(tensor).detach().clone()
        return name

    def note_gathers(self, world: World) -> None:
        known = {(g.filename, g.lineno, g.operation) for g in self.gathers}
        for (site, operation), shape in world.run.gathers.items():
            if (*site, operation) not in known:
                self.gathers.append(GatherSite(site.filename, site.lineno, operation, tuple(shape)))


def prepare_fork(module: nn.Module) -> None:
    """Keep the run quiet, and away from the weights of the process that forked it."""
    warnings.simplefilter("ignore")
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if not is_lazy(tensor) and tensor.layout == torch.strided and tensor.is_shared():
            tensor.data = tensor.data.clone()  # A fork does not copy shared memory.


def compare_calls(world: World) -> None:
    """From now on the ranks compare each collective's line before they run it."""
    world.ledger.check_call = world.everyone.check_call if world.size > 1 else None


def record(
    module: LightningModule, datamodule: object, grid: Axes | None, steps: int, leader: Recording | None
) -> Recording:
    """Fit, validate, test and predict, as far as the module can. This changes its arguments and the process.

    Args:
        grid: `None` for plain Lightning.
        leader: The run whose gradients the optimizer gets, once this run's own are recorded. Otherwise Adam would
            blow rounding noise up into different weights.
    """
    package = pytorch_lightning if isinstance(module, pytorch_lightning.LightningModule) else lightning.pytorch
    prepare_fork(module)
    package.seed_everything(0, workers=True, verbose=False)
    recorder = _Recorder(steps, leader)
    trainer = package.Trainer(
        accelerator="cpu",
        strategy="auto" if grid is None else ScaleGNNStrategy(grid),
        devices=1 if grid is None else int(np.prod(grid)),
        callbacks=[recorder],
        default_root_dir=tempfile.gettempdir(),
        max_epochs=steps,
        limit_val_batches=steps,
        limit_test_batches=steps,
        limit_predict_batches=steps,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )

    def can(stage: str) -> bool:
        hooks = ((module, f"{stage}_step"), (module if datamodule is None else datamodule, f"{stage}_dataloader"))
        return all(not getattr(owner, hook).__module__.startswith(_LIGHTNING) for owner, hook in hooks)

    for stage in ["fit", *filter(can, ("test", "predict"))]:
        with contextlib.redirect_stdout(io.StringIO()):
            result = getattr(trainer, stage)(module, datamodule=datamodule)
        trainer.strategy.barrier()
        recorder.after(stage, trainer, result)
    if not trainer.is_global_zero:
        del recorder.recording.values["predictions"]  # They are large, and gathered alike on every rank.
    return recorder.recording


class _Recorder(lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    def __init__(self, steps: int, leader: Recording | None) -> None:
        self.recording, self._steps, self._leader = Recording(), steps, leader
        self._step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, ScaleGNNStrategy):
            compare_calls(trainer.strategy._world)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._step += 1
        trainer.should_stop |= self._step >= self._steps

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if not getattr(trainer.strategy, "_skipped", False):  # The strategy's stand-in for `None`.
            self.recording.keep("losses", f"step {self._step}", loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: object) -> None:
        for name, parameter in pl_module.named_parameters():
            if not is_lazy(parameter) and parameter.grad is not None:
                key = self.recording.keep("gradients", f"{name}, step {self._step}", parameter.grad)
                leaders = self._leader.values["gradients"].get(key) if self._leader else None
                if leaders is not None and leaders.shape == parameter.grad.shape:
                    parameter.grad = leaders.clone()

    def after(self, stage: str, trainer: Trainer, result: object) -> None:
        found = [("predictions", result, "batch") if stage == "predict" else ("metrics", trainer.callback_metrics, "")]
        if stage == "fit":
            found.append(("weights", trainer.lightning_module.state_dict(), ""))
        for quantity, value, prefix in found:
            for name, tensor in tensors_in(value, prefix):
                self.recording.keep(quantity, name, tensor)
        if isinstance(trainer.strategy, ScaleGNNStrategy):
            self.recording.note_gathers(trainer.strategy._world)


def tensors_in(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    """The numbers in a nested result, each with its path."""
    if isinstance(value, BaseData):
        value = value.to_dict()
    if isinstance(value, np.ndarray | np.generic | float | int) and np.asarray(value).dtype.kind in "biuf":
        yield name, torch.from_numpy(np.array(value, np.float64))
    elif isinstance(value, Tensor) and not is_lazy(value):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}[{key!r}]" if name else str(key))
