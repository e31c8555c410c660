"""Predictions written from every rank."""

import math
import os
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.testing import assert_close
from torch_geometric.loader import DataLoader

from lightning_scalegnn import ScaleGNNDataModule, ShardedPredictionWriter
from lightning_scalegnn.io.source import Source
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.tensor import redistribute
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import Classifier

NAMES = ["ant", "bee", "cat", "dog", "eel"]
IDS = [f"node {100 - index}" for index in range(67)]
PICKED = torch.tensor([9, 2, 40])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    data = graphs.directed()
    data.y[-1] = -1
    nodes = {"x": data.x, "y": data.y, "test_mask": data.test_mask}
    source = Source(67, [nodes], [{"edge_index": data.edge_index}], [pa.array(IDS)], NAMES)
    return write_store(source, tmp_path_factory.mktemp("named") / "store", progress=False).path


def module_returning(step):
    class Predictor(Classifier):
        def predict_step(self, batch, _):
            return step(self(batch), batch)

    torch.manual_seed(0)
    return Predictor()


def predict(grid, source, folder, step=lambda out, batch: out):
    loader = source if isinstance(source, DataLoader) else ScaleGNNDataModule(source).predict_dataloader()
    trainer = trainer_on(grid, callbacks=ShardedPredictionWriter(folder))
    with mock.patch.object(redistribute, "_require_room", side_effect=AssertionError("gathered")):
        assert trainer.predict(module_returning(step), loader) is None


def table_of(grid, source, folder, *step):
    ranks.run(math.prod(grid or (1,)), predict, grid, source, folder / "out", *step)
    return pq.read_table(folder / "out").to_pylist()


def logits():
    return module_returning(None)(graphs.directed()).detach()


@pytest.mark.parametrize("grid", [None, (2, 2, 2)])
def test_every_rank_writes_its_nodes_with_their_own_ids_and_labels(grid, store, tmp_path):
    rows = sorted(table_of(grid, store, tmp_path), key=lambda row: IDS.index(row["id"]))
    assert [row["id"] for row in rows] == IDS
    assert_close(torch.tensor([row["prediction"] for row in rows]), logits())
    assert [row["prediction_label"] for row in rows] == [NAMES[index] for index in logits().argmax(1)]
    assert [row["label"] for row in rows] == [NAMES[index] for index in graphs.directed().y[:-1]] + [None]
    sizes = [pq.read_metadata(part).num_rows for part in (tmp_path / "out").iterdir()]
    assert len(sizes) == math.prod(grid or (1,)) and max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize(
    ("step", "ids"),
    [
        (lambda out, batch: out[batch.test_mask], graphs.directed().test_mask.nonzero()[:, 0]),
        (lambda out, batch: out[PICKED], PICKED),
        (lambda out, batch: out[5:30][PICKED[:2]], PICKED[:2] + 5),
    ],
)
def test_selected_rows_keep_their_ids_also_where_a_rank_has_none(step, ids, store, tmp_path):
    rows = {row["id"]: row["prediction"] for row in table_of((2, 2, 2), store, tmp_path, step)}
    assert len(rows) == len(ids)
    assert_close(torch.tensor([rows[IDS[index]] for index in ids]), logits()[ids])


def test_a_dict_names_its_columns(tmp_path):
    def step(out, batch):
        return {"best": out.argmax(1), "id": batch.n_id * 2, "pair": (out[:, 0], out.mean())}

    rows = sorted(table_of((1, 2, 1), graphs.directed(), tmp_path, step), key=lambda row: row["id"])
    assert list(rows[0]) == ["id", "label", "best", "prediction_id", "pair_0", "pair_1"]
    assert [(row["best"], row["prediction_id"]) for row in rows] == [
        (c, 2 * i) for i, c in enumerate(logits().argmax(1))
    ]
    assert_close(torch.tensor([row["pair_1"] for row in rows]), logits().mean().expand(67))


def test_rows_that_are_no_nodes_are_numbered(tmp_path):
    data = graphs.directed()
    rows = table_of((1, 2, 1), DataLoader([data, data]), tmp_path, lambda out, batch: out[batch.edge_index[0], 0])
    rows.sort(key=lambda row: (row["batch"], row["row"]))
    assert_close(torch.tensor([row["prediction"] for row in rows]), logits()[data.edge_index[0], 0].repeat(2))


def test_earlier_predictions_stay_until_new_ones_are_whole(store, tmp_path):
    earlier = table_of((2, 1, 1), store, tmp_path)
    with pytest.raises(TypeError, match="returned a str"):
        predict((1, 1, 1), store, tmp_path / "out", lambda out, batch: "text")
    assert pq.read_table(tmp_path / "out").to_pylist() == earlier
    assert len(table_of((1, 1, 1), store, tmp_path)) == 67
    assert os.listdir(tmp_path) == ["out"]
    (tmp_path / "out" / "notes.txt").touch()
    with pytest.raises(ValueError, match="something other than predictions"):
        ShardedPredictionWriter(tmp_path / "out")


def gather_too_much():
    module = module_returning(lambda out, batch: out.repeat(1, 1000))
    with mock.patch.dict(os.environ, SCALEGNN_MEMORY="1MB"), pytest.raises(MemoryError) as refusal:
        trainer_on((2, 1, 1)).predict(module, datamodule=ScaleGNNDataModule(graphs.directed()))
    return str(refusal.value)


def test_a_gather_that_would_not_fit_is_refused_on_every_rank():
    for message in ranks.run(2, gather_too_much):
        assert "[67, 5000]" in message and "ShardedPredictionWriter" in message


@pytest.mark.parametrize("grid", [None, (2, 1, 1)])
def test_a_graphs_own_n_id_is_written_as_it_is(grid, tmp_path):
    data = graphs.directed()
    data.n_id = 1000 + 3 * torch.arange(67)
    rows = sorted(table_of(grid, data, tmp_path), key=lambda row: row["id"])
    assert [row["id"] for row in rows] == data.n_id.tolist()
    assert_close(torch.tensor([row["prediction"] for row in rows]), logits())


def test_another_table_in_parts_is_not_replaced(tmp_path):
    pq.write_table(pa.table({"id": IDS}), tmp_path / "part-00000.parquet")
    with pytest.raises(ValueError, match="something other than predictions"):
        ShardedPredictionWriter(tmp_path)


def test_no_column_overwrites_another(store, tmp_path):
    def step(out, batch):
        return {"label": out[:, 0], "prediction": out, "best_label": out[:, 1], "best": out.argmax(1)}

    rows = sorted(table_of(None, store, tmp_path, step), key=lambda row: IDS.index(row["id"]))
    assert_close(torch.tensor([[row["prediction_label"], row["best_label"]] for row in rows]), logits()[:, :2])
    assert [row["prediction_best_label"] for row in rows] == [NAMES[index] for index in logits().argmax(1)]


def test_a_checkpoint_keeps_its_classes_on_a_store_that_numbers_them_otherwise(store, tmp_path):
    data, module, checkpoint = graphs.directed(), module_returning(lambda out, batch: out), tmp_path / "model.ckpt"
    nodes, edges = {"x": data.x, "y": data.y % 2, "test_mask": data.test_mask}, {"edge_index": data.edge_index}
    other = write_store(Source(67, [nodes], [edges], [pa.array(IDS)], NAMES[3:]), tmp_path / "other", progress=False)
    trainer = trainer_on(None, callbacks=ShardedPredictionWriter(tmp_path / "out"))
    trainer.test(module, datamodule=ScaleGNNDataModule(store, input_test_nodes=[0]), verbose=False)
    trainer.save_checkpoint(checkpoint)
    trainer.predict(module, datamodule=ScaleGNNDataModule(other.path), ckpt_path=checkpoint)
    table = pq.read_table(tmp_path / "out").to_pydict()
    assert table["prediction_label"] == [NAMES[index] for index in logits().argmax(1)]
    assert table["label"] == [NAMES[3 + index] for index in data.y % 2]
    with pytest.raises(ValueError, match="Class 0 is 'ant' in the checkpoint, but 'dog'"):
        trainer.test(module, datamodule=ScaleGNNDataModule(other.path), ckpt_path=checkpoint)


def test_a_mount_point_is_refused_before_any_work(tmp_path):
    with mock.patch("os.path.ismount", return_value=True), pytest.raises(ValueError, match="mount point"):
        ShardedPredictionWriter(tmp_path)


def test_lightning_does_not_warn_of_batch_indices(store, tmp_path, recwarn):
    trainer = trainer_on(None, callbacks=ShardedPredictionWriter(tmp_path / "out"))
    trainer.predict(module_returning(lambda out, batch: out), datamodule=ScaleGNNDataModule(store))
    assert not [warning for warning in recwarn if "batch indices" in str(warning.message)]
