"""What a session is told about a Trainer, and what changes in the Trainer's loops while it lasts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from lightning.pytorch import Trainer

from lightning_scalegnn.embedding import optimizer
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.session import Driver, Position, Session
from lightning_scalegnn.session.table_choice import node_counts_of
from lightning_scalegnn.strategy import logs
from lightning_scalegnn.strategy.signals import Signals
from lightning_scalegnn.utils.patching import replaced

_OF_TRAINER = (
    "precision max_epochs max_steps accumulate_grad_batches gradient_clip_val check_val_every_n_epoch "
    "val_check_interval num_sanity_val_steps limit_train_batches limit_val_batches limit_test_batches"
)


def trainer_options(trainer: Trainer) -> dict[str, object]:
    """Those that all ranks must have been given alike, by their names in a message."""
    options = {f"the Trainer's `{name}`": getattr(trainer, name, None) for name in _OF_TRAINER.split()}
    return {**options, "the stage": trainer.state.fn}


def position_of(trainer: Trainer) -> Position:
    return Position(trainer.current_epoch, trainer.fit_loop.batch_idx)


def driver_of(trainer: Trainer, lightning: ModuleType, is_training: Callable[[], bool]) -> Driver:
    """`lightning` is the package that the Trainer is from."""
    callbacks = vars(trainer)["callbacks"]
    profiler = vars(trainer)["profiler"]
    return Driver(
        optimizers=lambda: trainer.optimizers,
        schedulers=lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
        is_training=is_training,
        node_counts=_node_counts(trainer),
        averages_weights=any("WeightAveraging" in base.__name__ for each in callbacks for base in type(each).__mro__),
        owners={"datamodule": vars(trainer).get("datamodule"), "callbacks": callbacks},
        say=lightning.utilities.rank_zero_info,
        profiler=None if type(profiler).__name__ == "PassThroughProfiler" else profiler,
        shows_progress=trainer.progress_bar_callback is not None,
    )


@contextmanager
def running(trainer: Trainer, lightning: ModuleType, session: Session) -> Iterator[Signals]:
    """Open a prepared session, and fit the Trainer's loops to it."""
    plugin = trainer.precision_plugin
    everyone = session.world.everyone
    session.open(getattr(plugin, "scaler", None), partial(_load_graph, trainer, is_compared=everyone.size > 1))
    with ExitStack() as undo:
        undo.callback(session.close)
        undo.enter_context(logs.sync_dist_not_advised())
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            # Lightning does this under Gloo too. Caches must outlive evaluation, which inference tensors cannot.
            undo.enter_context(replaced(loop, "inference_mode", False))
        signals = Signals(trainer, session)
        undo.enter_context(signals.shared())
        undo.enter_context(_finished_epochs_left_behind(trainer.fit_loop, lightning))
        end_epoch = partial(_end_epoch, trainer, session, trainer.fit_loop.on_advance_end)
        undo.enter_context(replaced(trainer.fit_loop, "on_advance_end", end_epoch))
        if session.pool.replicas > 1:
            combine = lightning.callbacks.LambdaCallback(on_train_epoch_end=partial(_combine_logs, session))
            callbacks = vars(trainer)["callbacks"]
            callbacks.insert(0, combine)
            undo.callback(callbacks.remove, combine)
        if session.tables:
            undo.enter_context(replaced(plugin, "clip_grad_by_norm", partial(optimizer.clip_by_norm, everyone)))
            undo.enter_context(replaced(plugin, "clip_grad_by_value", optimizer.clip_by_value))
        yield signals


def _load_graph(trainer: Trainer, is_compared: bool) -> None:
    datamodule = vars(trainer).get("datamodule")
    if isinstance(datamodule, ScaleGNNDataModule):
        datamodule._load(is_compared=is_compared)


def _end_epoch(trainer: Trainer, session: Session, on_advance_end: Callable[[], None]) -> None:
    session.end_epoch(trainer.current_epoch)
    on_advance_end()


def _combine_logs(session: Session, trainer: Trainer, _: object) -> None:
    logs.combine_epoch_logs(trainer._results or {}, session.replicas(training=True))


def _finished_epochs_left_behind(fit_loop: Any, lightning: ModuleType) -> AbstractContextManager[None]:
    """With `max_steps`, Lightning would re-enter an epoch that had ended, and so skip the next one's samples."""
    load_state_dict = fit_loop.load_state_dict

    def load(*args: object, **kwargs: object) -> None:
        load_state_dict(*args, **kwargs)
        epochs = fit_loop.epoch_progress.current
        if epochs.ready == epochs.started == epochs.processed:
            lightning.loops._Loop.restarting.fset(fit_loop, False)

    return replaced(fit_loop, "load_state_dict", load)


def _node_counts(trainer: Trainer) -> set[int]:
    """The numbers of rows that mean "one for each node", as far as the Trainer's data tells before it is loaded."""
    loops = trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    counts = set()
    sampler: object
    for data in (vars(trainer).get("datamodule"), *(loop._data_source.instance for loop in loops)):
        if isinstance(data, Loader):
            graph, sampler = data.source.graph, data.source
        elif isinstance(data, ScaleGNNDataModule):
            graph, sampler = data._graph, data._walker
        else:
            continue
        counts |= node_counts_of(graph, sampler)
    return counts
