"""Where a table's values would be lost or mixed up, an error comes first."""

import os

import lightning as L
import pytest
import torch
from torch import nn

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, export_checkpoint
from lightning_scalegnn.embedding import checkpoint
from support import graphs, ranks
from support.graphs import FEATURES
from support.trainers import trainer_on
from support.training import NODES, QUIET, Embedded, assert_same


def data():
    return ScaleGNNDataModule(graphs.directed())


def test_a_forked_fit_that_could_not_hand_its_table_back_does_not_start():
    class Untrained(Embedded):
        def on_train_start(self):
            raise AssertionError("It trains.")

    def attempt():
        os.environ["SCALEGNN_MEMORY"] = str(NODES * FEATURES * 4)
        trainer = L.Trainer(strategy=ScaleGNNStrategy(start_method="fork"), devices=2, max_steps=1, **QUIET)
        with pytest.raises(MemoryError, match=r'table `table` would be lost.*start_method="popen"'):
            trainer.fit(Untrained(device="meta"), data())

    try:
        ranks.run(1, attempt)
    finally:
        ranks.stop(1)  # Its environment has changed.


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_values_that_torch_dropped_are_not_replaced_by_random_ones():
    trained, module = Embedded(), Embedded(device="meta")
    module.load_state_dict(trained.state_dict())
    with pytest.raises(ValueError, match=r"loaded at \S+test_nothing_lost.py:\d+. .* `assign=True`"):
        trainer_on((1, 1, 1)).test(module, data(), verbose=False)
    module.load_state_dict(trained.state_dict(), assign=True)
    got, expected = (trainer_on(grid).test(module, data(), verbose=False) for grid in ((1, 1, 1), None))
    assert_same([got], expected)


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.long)])
def test_replicas_that_read_different_tables_are_told(is_whole):
    def read(self, batch):
        table = [self.table, self.other][self.global_rank]
        return table.weight * 1 if is_whole else table(batch.n_id)

    def attempt():
        module = Embedded(read)
        module.other = nn.Embedding(NODES, FEATURES)
        with pytest.raises(RuntimeError, match="while another reads a different one"):
            trainer_on((1, 1, 1)).fit(module, data())

    ranks.run(2, attempt)


def test_rows_on_another_hosts_disk_do_not_replace_a_checkpoint(tmp_path):
    path = tmp_path / "last.ckpt"

    def save_twice():
        trainer = trainer_on((2, 1, 1), {"sharded_checkpoints": True}, max_epochs=1)
        trainer.fit(module := Embedded(device="meta"), data())
        trainer.save_checkpoint(path)
        write = checkpoint._write_tables

        def on_own_disk(runs, folder, *others):
            write(runs, tmp_path / "other host" if trainer.global_rank else folder, *others)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="that all hosts share"):
            patch.setattr(checkpoint, "_write_tables", on_own_disk)
            trainer.save_checkpoint(path)
        return float(module.table.weight.data.norm())

    norm, _ = ranks.run(2, save_twice)
    export_checkpoint(path, tmp_path / "plain.ckpt")
    assert float(torch.load(tmp_path / "plain.ckpt")["state_dict"]["table.weight"].norm()) == pytest.approx(norm)
