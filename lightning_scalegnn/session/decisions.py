"""Makes all ranks take Lightning's decisions alike, where a signal, a clock or a replica's own loss leads to them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from lightning.pytorch import Trainer

from lightning_scalegnn.comm.ledger import require_in_step
from lightning_scalegnn.session import metrics
from lightning_scalegnn.session.batches import Batches
from lightning_scalegnn.session.generators import Draws
from lightning_scalegnn.session.grids import GridPool
from lightning_scalegnn.utils.patching import replaced


class Decisions:
    """Lightning's signal handlers communicate, which hangs in mid-step. These only take note, for the step's end."""

    def __init__(self, trainer: Trainer, pool: GridPool, batches: Batches, draws: Draws) -> None:
        self._trainer, self._pool, self._everyone = trainer, pool, pool.world.everyone
        self._batches, self._draws = batches, draws
        self._sigterm = self._requeue_signal = 0
        self._lightnings_requeue: Callable[..., None] = trainer._signal_connector._slurm_sigusr_handler_fn

    @contextmanager
    def shared(self) -> Iterator[None]:
        signals, loop = self._trainer._signal_connector, self._trainer.fit_loop.epoch_loop
        replacements = [
            (signals, "_sigterm_notifier_fn", self._note_sigterm),
            (signals, "_slurm_sigusr_handler_fn", self._note_requeue),
            (loop, "_broadcast_sigterm_tensor", lambda: None),
            (loop, "on_advance_end", partial(self._after_training_batch, loop.on_advance_end)),
            (loop, "_get_monitor_value", partial(self._monitored, loop._get_monitor_value)),
        ]
        if self._trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
            replacements.append((loop, "_should_check_val_fx", partial(self._by_any_clock, loop._should_check_val_fx)))
        with ExitStack() as undo:
            for replacement in replacements:
                undo.enter_context(replaced(*replacement))
            yield

    def after_evaluation_step(self) -> None:
        """After SIGTERM, validation inside `fit` runs to its end, so that a resumed run has nothing to repeat."""
        trainer, everyone = self._trainer, self._everyone
        table = everyone.all_gather_ints([self._sigterm, self._requeue_signal, *everyone.ledger.marks])
        require_in_step(table[:, 2:], everyone.size)
        sigterm, requeue_signal = table[:, :2].max(0).tolist()
        if trainer.state.fn != "fit":
            trainer._signal_connector.received_sigterm |= bool(sigterm)
        if requeue_signal and not trainer.sanity_checking and (trainer.state.fn != "fit" or self._may_stop):
            with self._starting_evaluation_over():
                self._requeue(requeue_signal)

    def _note_sigterm(self, *_: object) -> None:
        self._sigterm = 1

    def _note_requeue(self, number: int, _: object) -> None:
        self._requeue_signal = number

    def _after_training_batch(self, on_advance_end: Callable[..., None], fetcher: object) -> None:
        """One collective carries the step's flags and digest, and the next batch's sizes."""
        trainer, world, replica = self._trainer, self._pool.world, self._pool.replica(training=True)
        has_drawn = replica.size > 1 and (self._draws.look() or self._draws.were_seen)
        flags = [self._sigterm, self._requeue_signal, bool(trainer.should_stop), has_drawn, *world.ledger.marks]
        upcoming = self._batches.upcoming()
        table = self._everyone.all_gather_ints(flags + (upcoming[0].own_counts() if upcoming else []))
        require_in_step(table[world.hosts.by_host, 4 : len(flags)], replica.size)
        if upcoming:
            upcoming[0].set_counts(table[upcoming[1].replica.members, len(flags) :])
        sigterm, requeue_signal, should_stop, has_drawn = table[:, :4].max(0).tolist()
        trainer.should_stop, self._draws.are_expected = bool(should_stop), bool(has_drawn)
        may_stop = self._may_stop
        trainer._signal_connector.received_sigterm |= may_stop and bool(sigterm)
        self._requeue_signal = self._requeue_signal or requeue_signal
        on_advance_end(fetcher)
        if may_stop and requeue_signal and self._requeue_signal:  # unless validation has just seen to it
            self._requeue(requeue_signal)

    @property
    def _may_stop(self) -> bool:
        """Between the batches of one accumulated gradient, a checkpoint would lose that gradient."""
        return not self._trainer.fit_loop._should_accumulate()

    def _requeue(self, number: int) -> None:
        self._requeue_signal = 0
        self._lightnings_requeue(number, None)

    @contextmanager
    def _starting_evaluation_over(self) -> Iterator[None]:
        """SLURM will not wait for an evaluation to end, and no checkpoint holds its metrics so far."""
        trainer = self._trainer
        progress = trainer.fit_loop.epoch_loop.val_loop.batch_progress
        with ExitStack() as undo:
            if trainer.state.fn == "fit":
                undo.enter_context(replaced(progress, "current", type(progress.current)()))
                undo.enter_context(replaced(progress, "is_last_batch", False))
            else:
                undo.enter_context(replaced(trainer, "save_checkpoint", lambda *_: None))
            yield

    def _monitored(self, get_monitor_value: Callable[[str], object], key: str) -> object:
        """Replicas whose plateau schedulers saw different losses would drift apart."""
        value = get_monitor_value(key)
        if value is None or self._pool.replicas == 1:
            return value
        return metrics.reduce(torch.as_tensor(value), self._pool.across_replicas(training=True), "mean")

    def _by_any_clock(self, should_validate: Callable[..., bool], data_fetcher: object) -> bool:
        return bool(self._everyone.all_reduce_ints([int(should_validate(data_fetcher))], "max")[0])
