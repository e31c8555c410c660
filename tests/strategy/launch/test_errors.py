"""The exception of a forked rank reaches the caller as its own type."""

import lightning as L
import pytest

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.strategy.launch import faults
from support import graphs, ranks
from support.training import QUIET, Classifier


def caught_from(error, on_ranks):
    class Failing(Classifier):
        def training_step(self, batch, index):
            if self.global_rank in on_ranks:
                if len(on_ranks) == 1:
                    error.rows = batch.x  # Pickling it would gather.
                raise error
            return super().training_step(batch, index)

    trainer = L.Trainer(strategy=ScaleGNNStrategy(start_method="fork"), devices=2, max_epochs=1, **QUIET)
    with pytest.raises(type(error)) as caught:
        trainer.fit(Failing(), ScaleGNNDataModule(graphs.directed()))
    return caught.value


def test_the_caller_catches_the_users_own_type():
    def attempts():
        class Pruned(Exception):  # Pickle can neither find this class nor call it.
            def __init__(self, epoch, score):
                super().__init__(f"{score} at epoch {epoch}")
                self.epoch = epoch

        faults._GRACE_SECONDS = 0.5
        missing, pruned = (
            caught_from(FileNotFoundError(2, "No file", "a.txt"), [0, 1]),
            caught_from(Pruned(3, 0.5), [1]),
        )
        assert pruned.epoch == 3
        return missing.filename, str(pruned), pruned.__notes__[0]

    try:
        [(filename, message, note)] = ranks.run(1, attempts)
    finally:
        ranks.stop(1)  # Lightning leaves the launcher's variables in the environment.
    assert (filename, message) == ("a.txt", "0.5 at epoch 3")
    assert note.startswith("Rank 1 raised it") and "in training_step" in note
