"""Makes all ranks take Lightning's decisions alike, where a signal, a clock or a replica's own loss leads to them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from lightning.pytorch import Trainer

from lightning_scalegnn.session import Flags, Session, metrics
from lightning_scalegnn.utils.patching import replaced


class Signals:
    """Stands in for Lightning's signal handlers, which communicate and so hang in mid-step.

    These only take note. The ranks learn of a signal from the flags at the step's end.
    """

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer = trainer
        self._session = session
        self._sigterm = 0
        self._requeue_signal = 0
        self._lightnings_requeue: Callable[..., None] = trainer._signal_connector._slurm_sigusr_handler_fn

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For the length of a run."""
        signals = self._trainer._signal_connector
        loop = self._trainer.fit_loop.epoch_loop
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
        trainer = self._trainer
        flags = self._session.end_evaluation_step(Flags(self._sigterm, self._requeue_signal))
        is_fitting = trainer.state.fn == "fit"
        if flags.sigterm and not is_fitting:
            trainer._signal_connector.received_sigterm = True
        if flags.requeue_signal and not trainer.sanity_checking and (not is_fitting or self._may_stop()):
            with self._starting_evaluation_over():
                self._requeue(flags.requeue_signal)

    def _note_sigterm(self, *_: object) -> None:
        self._sigterm = 1

    def _note_requeue(self, number: int, _: object) -> None:
        self._requeue_signal = number

    def _after_training_batch(self, on_advance_end: Callable[..., None], fetcher: object) -> None:
        trainer = self._trainer
        flags = self._session.end_training_step(Flags(self._sigterm, self._requeue_signal, bool(trainer.should_stop)))
        trainer.should_stop = bool(flags.should_stop)
        may_stop = bool(flags.sigterm or flags.requeue_signal) and self._may_stop()
        if may_stop and flags.sigterm:
            trainer._signal_connector.received_sigterm = True
        self._requeue_signal = self._requeue_signal or flags.requeue_signal
        on_advance_end(fetcher)
        if may_stop and flags.requeue_signal and self._requeue_signal:  # unless validation has just seen to it
            self._requeue(flags.requeue_signal)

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
        replicas = self._session.replicas(training=True)
        if value is None or replicas.size == 1:
            return value
        return metrics.reduce(torch.as_tensor(value), replicas, "mean")

    def _by_any_clock(self, should_validate: Callable[..., bool], data_fetcher: object) -> bool:
        everyone = self._session.world.everyone
        return bool(everyone.all_reduce_ints([int(should_validate(data_fetcher))], "max")[0])
