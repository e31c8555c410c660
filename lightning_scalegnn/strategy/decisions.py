"""Makes all ranks take Lightning's decisions alike, where a signal, a clock or a replica's own loss leads to them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from lightning.pytorch import Trainer

from lightning_scalegnn.strategy import metrics
from lightning_scalegnn.strategy.grids import GridPool
from lightning_scalegnn.utils.patching import replaced


class Decisions:
    """Lightning's signal handlers communicate, which hangs in mid-step. These only take note, for the step's end."""

    def __init__(self, trainer: Trainer, pool: GridPool) -> None:
        self._trainer, self._pool, self._everyone = trainer, pool, pool.world.everyone
        self._sigterm = self._requeue_signal = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        signals, loop = self._trainer._signal_connector, self._trainer.fit_loop.epoch_loop
        requeue = signals._slurm_sigusr_handler_fn
        replacements = [
            (signals, "_sigterm_notifier_fn", self._note_sigterm),
            (signals, "_slurm_sigusr_handler_fn", self._note_requeue),
            (loop, "_broadcast_sigterm_tensor", lambda: None),
            (loop, "on_advance_end", partial(self._after_training_batch, loop.on_advance_end, requeue)),
            (loop, "_get_monitor_value", partial(self._monitored, loop._get_monitor_value)),
        ]
        if self._trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
            replacements.append((loop, "_should_check_val_fx", partial(self._by_any_clock, loop._should_check_val_fx)))
        with ExitStack() as undo:
            for replacement in replacements:
                undo.enter_context(replaced(*replacement))
            yield

    def after_evaluation_step(self) -> None:
        """Validation inside `fit` runs to its end, so that a resumed run has nothing to repeat."""
        if self._trainer.state.fn != "fit" and self._everyone.all_reduce_ints([self._sigterm], "max")[0]:
            self._trainer._signal_connector.received_sigterm = True

    def _note_sigterm(self, *_: object) -> None:
        self._sigterm = 1

    def _note_requeue(self, number: int, _: object) -> None:
        self._requeue_signal = number

    def _after_training_batch(
        self, on_advance_end: Callable[..., None], requeue: Callable[..., None], fetcher: object
    ) -> None:
        trainer = self._trainer
        flags = [self._sigterm, self._requeue_signal, int(trainer.should_stop)]
        sigterm, requeue_signal, should_stop = self._everyone.all_reduce_ints(flags, "max")
        trainer.should_stop = bool(should_stop)
        # Between the batches of one accumulated gradient, a checkpoint would lose that gradient.
        may_stop = not trainer.fit_loop._should_accumulate()
        trainer._signal_connector.received_sigterm |= may_stop and bool(sigterm)
        on_advance_end(fetcher)
        if may_stop and requeue_signal:
            self._requeue_signal = 0
            requeue(requeue_signal, None)

    def _monitored(self, get_monitor_value: Callable[[str], object], key: str) -> object:
        """Replicas whose plateau schedulers saw different losses would drift apart."""
        value = get_monitor_value(key)
        if value is None or self._pool.replicas == 1:
            return value
        return metrics.reduce(torch.as_tensor(value), self._pool.across_replicas(training=True), "mean")

    def _by_any_clock(self, should_validate: Callable[..., bool], data_fetcher: object) -> bool:
        return bool(self._everyone.all_reduce_ints([int(should_validate(data_fetcher))], "max")[0])
