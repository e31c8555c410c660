"""The patches to Lightning and PyG that last for the whole process, where those offer no hook.

None is ever undone. All behave as before under other strategies.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import lightning.fabric.connector
import lightning.fabric.plugins.environments as fabric
import lightning.fabric.wrappers
import lightning.pytorch.core.saving
import lightning_fabric.connector
import lightning_fabric.plugins.environments as standalone
import lightning_fabric.wrappers
import pytorch_lightning.core.saving
import torch_geometric.data.lightning
from lightning.pytorch.loops import fetchers
from lightning.pytorch.trainer.connectors import accelerator_connector
from pytorch_lightning.loops import fetchers as standalone_fetchers
from pytorch_lightning.trainer.connectors import accelerator_connector as standalone_connector
from torch import nn

from lightning_scalegnn import schema
from lightning_scalegnn.comm.mpi import library
from lightning_scalegnn.loaders import following
from lightning_scalegnn.loaders.drop_in import DropInLoader
from lightning_scalegnn.loaders.epochs import Teller
from lightning_scalegnn.loaders.renumbering import Follower
from lightning_scalegnn.session import metrics
from lightning_scalegnn.strategy.launch.environments import CHOSEN_BY_USER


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


def patch_spawned_results() -> None:
    """From the import on. Under `ddp_spawn` the parent's module would get the weights, but not what they stand for."""
    for package in (lightning.pytorch, pytorch_lightning):
        launcher = package.strategies.launchers._MultiProcessingLauncher

        def get(self: Any, trainer: Any, lightnings: Any = launcher.get_extra_results) -> dict[str, Any]:
            module = trainer.lightning_module
            return lightnings(self, trainer) | schema.entry_of(module) | following.entry_of(module)

        def update(self: Any, trainer: Any, extra: Any, lightnings: Any = launcher.update_main_process_results) -> None:
            lightnings(self, trainer, extra)
            if trainer.state.fn == "fit":
                schema.remember(trainer.lightning_module, schema.loaded(extra))
                following.restore(trainer.lightning_module, extra)

        launcher.get_extra_results = get
        launcher.update_main_process_results = update


def patch_sampler_epochs() -> None:
    """From the import on. A sampler cannot tell who names its epoch, and for a drop-in loader that matters."""
    tellers: dict[Any, Teller] = dict.fromkeys([lightning.fabric.wrappers, lightning_fabric.wrappers], Teller.FABRIC)
    for package in (lightning.pytorch, pytorch_lightning):
        modules = package.loops.fit_loop, package.loops.evaluation_loop, package.trainer.connectors.data_connector
        tellers |= dict.fromkeys(modules, Teller.TRAINER)
    for module, teller in tellers.items():
        module._set_sampler_epoch = partial(_set_sampler_epoch, module._set_sampler_epoch, teller)


def _set_sampler_epoch(lightnings: Callable[[object, int], None], teller: Teller, loader: object, epoch: int) -> None:
    lightnings(loader, epoch)
    if isinstance(loader, DropInLoader):
        loader.note_teller(teller)


class _TellingLoaders:
    """A loop's fetcher that tells this package's loaders whose step a batch is for."""

    combined_loader: Any

    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def __iter__(self) -> Any:
        return self._follower.fetch(super().__iter__)  # type: ignore[misc]  # It reads ahead where there is no length.

    def __next__(self) -> Any:
        fetched = self._follower.fetch(super().__next__)  # type: ignore[misc]
        self._follower.before_step(fetched, self.combined_loader.flattened)
        return fetched

    def reset(self) -> None:
        super().reset()  # type: ignore[misc]
        self._follower.forget()


class _Fetcher(_TellingLoaders, fetchers._PrefetchDataFetcher):
    """For `lightning`."""


class _StandaloneFetcher(_TellingLoaders, standalone_fetchers._PrefetchDataFetcher):
    """For `pytorch_lightning`."""


def patch_fetchers(strategy_class: type) -> None:
    """From the import on. Under another strategy, only a loader can have a Trainer's steps checked."""
    for package, ours in ((lightning.pytorch, _Fetcher), (pytorch_lightning, _StandaloneFetcher)):
        for loop in (package.loops.fit_loop, package.loops.evaluation_loop, package.loops.prediction_loop):

            def select(trainer: Any, stage: Any, lightnings: Any = loop._select_data_fetcher, ours: Any = ours) -> Any:
                fetcher = lightnings(trainer, stage)
                is_usual = type(fetcher) in ours.__bases__  # A step with `dataloader_iter` fetches for itself.
                if is_usual and not isinstance(trainer.strategy, strategy_class):
                    return ours(Follower(trainer, stage.value))
                return fetcher

            loop._select_data_fetcher = select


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


def patch_compile_check(strategy_class: type) -> None:
    """From the import on. Lightning refuses a compiled module under any strategy but a few of its own."""
    for package in (lightning.pytorch, pytorch_lightning):
        trainers = package.trainer.trainer

        def verify(model: Any, strategy: Any, lightnings: Any = trainers._verify_strategy_supports_compile) -> None:
            if not isinstance(strategy, strategy_class):
                lightnings(model, strategy)

        trainers._verify_strategy_supports_compile = verify


@cache
def patch_other_strategies(strategy_class: type) -> None:
    """From the first run on. Under any other strategy, metrics go back to gathering from all processes."""
    for package in (lightning.pytorch, pytorch_lightning):

        def run_stage(trainer: Any, lightnings: Callable[[Any], Any] = package.Trainer._run_stage) -> Any:
            if isinstance(trainer.strategy, strategy_class):
                return lightnings(trainer)
            with metrics.under_another_strategy():
                return lightnings(trainer)

        package.Trainer._run_stage = run_stage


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

    of_trainers = accelerator_connector._AcceleratorConnector, standalone_connector._AcceleratorConnector
    of_fabrics = lightning.fabric.connector._Connector, lightning_fabric.connector._Connector
    connector: Any
    for connector in (*of_trainers, *of_fabrics):

        def choose(
            self: Any, lightnings: Callable[[Any], object] = connector._choose_and_init_cluster_environment
        ) -> object:
            if (environment := lightnings(self)) is self._cluster_environment_flag:
                setattr(environment, CHOSEN_BY_USER, True)
            return environment

        connector._choose_and_init_cluster_environment = choose

    # Inside an allocation, Lightning would take the ranks of `mpiexec` for tasks of `srun`, and refuse `--ntasks`.
    if library.under_mpiexec():
        for slurm in (fabric.SLURMEnvironment, standalone.SLURMEnvironment):
            slurm.detect = staticmethod(lambda: False)  # type: ignore[method-assign]
