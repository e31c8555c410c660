"""Every patch that this package makes to another one for the whole process, where that one offers no hook.

None is ever undone, since sharded tensors and metrics outlive a run. All behave as before on ordinary tensors and
under other strategies.
"""

import math
import sys
from collections.abc import Callable
from functools import cache
from types import BuiltinMethodType
from typing import Any

import lightning.fabric.plugins.environments as fabric
import lightning.pytorch.core.saving
import lightning_fabric.plugins.environments as standalone
import pytorch_lightning.core.saving
import torch
import torch_geometric.data.lightning
import torchmetrics.metric
from lightning.pytorch.trainer.connectors import accelerator_connector
from pytorch_lightning.trainer.connectors import accelerator_connector as standalone_connector
from torch import Tensor, nn
from torch.autograd.function import FunctionMeta, _SingleLevelFunction

from lightning_scalegnn import schema
from lightning_scalegnn.comm.mpi import library
from lightning_scalegnn.loaders import following
from lightning_scalegnn.strategy import metrics
from lightning_scalegnn.strategy.embeddings import note_dropped_values
from lightning_scalegnn.strategy.launch.environments import CHOSEN_BY_USER
from lightning_scalegnn.tensor import functions, scripted
from lightning_scalegnn.tensor.interception import is_inside_patch
from lightning_scalegnn.tensor.rules import autograd
from lightning_scalegnn.utils.private_names import unsupported

# Until 2.13, `Function.apply` is Python code that calls its base class. From 2.14 it is torch's C function itself.
_IS_APPLY_NATIVE = isinstance(torch.autograd.Function.apply, BuiltinMethodType)
_OPERATORS = torch.library.Library("aten", "IMPL")


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        if not is_inside_patch():
            unsupported("torch", "`autograd.Function.apply` passes its patch by, so gradients would be lost")
        if torch._C._is_fwd_grad_enabled():
            unsupported("torch", "the inside of an `autograd.Function` cannot be told, so gradients could be lost")
        return tensor.clone()


@cache
def patch_autograd() -> None:
    """From the first run on. These skip `__torch_function__`, and would drop a shard's gradient, or crash."""
    owner = torch.autograd.Function if _IS_APPLY_NATIVE else _SingleLevelFunction
    owner.apply = classmethod(functions.apply)  # type: ignore[attr-defined]
    torch.autograd.backward = autograd.run_backward
    for name in ("ScriptFunction", "ScriptMethod"):
        script_class = getattr(torch._C, name)
        script_class.__call__ = _script_call(script_class.__call__)
    # Only calls with a tensor subclass have this key.
    _OPERATORS.impl("_has_compatible_shallow_copy_type", autograd.may_take_memory, "PythonTLSSnapshot")
    _Probe.apply(torch.zeros(0, device="cpu"))


def _script_call(native: Callable[..., Any]) -> Callable[..., Any]:
    def call(script: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        return scripted.call(native, script, *args, **kwargs)

    return call


def patch_stored_applies(module: nn.Module) -> None:
    """A native `apply` that was stored, as in `reverse = Reverse.apply`, escapes the patch. Replace it where it is.

    This finds those in globals and on the module's layers. `tensor/interception.py` refuses any other.
    """
    if not _IS_APPLY_NATIVE:
        return
    layers = list(module.modules())
    for owner in (*list(sys.modules.values()), *layers, *{base for layer in layers for base in type(layer).__mro__}):
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            value = value.__func__ if type(value) is staticmethod else value
            if type(value) is BuiltinMethodType and type(value.__self__) is FunctionMeta and value.__name__ == "apply":
                setattr(owner, name, value.__self__.apply)  # type: ignore[attr-defined]


def patch_torchmetrics() -> None:
    """From the first run on. Its own gather would count each row once for every rank of a replica."""
    if "gather_all_tensors" not in torchmetrics.metric.Metric.sync.__code__.co_names:
        unsupported("torchmetrics", "`Metric.sync` passes its patch by, so rows would be counted several times")
    torchmetrics.metric.gather_all_tensors = metrics.gather_by_stage  # type: ignore[assignment]


def patch_pygs_datamodules() -> None:
    """From the import on. They subclass `lightning`'s once that is installed, which `pytorch_lightning` refuses."""
    base = torch_geometric.data.lightning.datamodule.LightningDataModule
    if not issubclass(base, pytorch_lightning.LightningDataModule):
        base.__bases__ += (pytorch_lightning.LightningDataModule,)


def patch_loading() -> None:
    """From the import on. `load_from_checkpoint` would leave the names of the module's columns behind."""
    for saving in (lightning.pytorch.core.saving, pytorch_lightning.core.saving):

        def load_state(cls: type, checkpoint: Any, /, *args: Any, _own: Any = saving._load_state, **kwargs: Any) -> Any:
            loaded = _own(cls, checkpoint, *args, **kwargs)
            if isinstance(loaded, nn.Module):
                schema.remember(loaded, schema.in_checkpoint(checkpoint))
                following.restore(loaded, checkpoint)
            return loaded

        saving._load_state = load_state  # type: ignore[attr-defined]


def patch_embedding_loading() -> None:
    """From the import on. A table on `meta` takes no values, and a run would then initialise it as if it were new."""

    def load(layer: Any, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        kind: Any = nn.Embedding if isinstance(layer, nn.Embedding) else nn.EmbeddingBag
        super(kind, layer)._load_from_state_dict(state, prefix, *args, **kwargs)
        note_dropped_values(layer, state.get(f"{prefix}weight"))

    for kind in (nn.Embedding, nn.EmbeddingBag):
        kind._load_from_state_dict = load  # type: ignore[method-assign, assignment]


def patch_trainer_sizes(strategy_class: type) -> None:
    """From the import on. Modules scale a loss or a learning rate by these, so a replica counts as one device."""
    sizes: dict[str, Callable[[Any], int]] = {
        "world_size": lambda strategy: strategy.replicas_in_stage,
        "num_nodes": lambda strategy: math.gcd(strategy.replicas_in_stage, strategy.num_nodes),
        "num_devices": lambda strategy: strategy.replicas_in_stage // sizes["num_nodes"](strategy),
    }
    for package in (lightning.pytorch, pytorch_lightning):
        for name, size in sizes.items():
            original = getattr(package.Trainer, name).fget

            def get(trainer: Any, ours: Any = size, lightnings: Any = original) -> int:
                return ours(trainer.strategy) if isinstance(trainer.strategy, strategy_class) else lightnings(trainer)

            setattr(package.Trainer, name, property(get))


def patch_cluster_detection() -> None:
    """From the import on, since a Trainer looks for a cluster before it makes its strategy."""
    # Looking for MPI starts it, which opens ports, and fails where mpi4py has no library.
    for mpi in (fabric.MPIEnvironment, standalone.MPIEnvironment):

        def detect(lightnings: Callable[[], bool] = mpi.detect) -> bool:
            try:
                return library.may_be_launched() and lightnings()
            except RuntimeError:
                return False

        mpi.detect = staticmethod(detect)  # type: ignore[method-assign]

    for connector in (accelerator_connector._AcceleratorConnector, standalone_connector._AcceleratorConnector):

        def choose(
            self: Any, lightnings: Callable[[Any], object] = connector._choose_and_init_cluster_environment
        ) -> object:
            if (environment := lightnings(self)) is self._cluster_environment_flag:
                setattr(environment, CHOSEN_BY_USER, True)
            return environment

        connector._choose_and_init_cluster_environment = choose  # type: ignore[assignment, method-assign]

    # Inside an allocation, Lightning would take the ranks of `mpiexec` for tasks of `srun`, and refuse `--ntasks`.
    if library.under_mpiexec():
        for slurm in (fabric.SLURMEnvironment, standalone.SLURMEnvironment):
            slurm.detect = staticmethod(lambda: False)  # type: ignore[method-assign]
