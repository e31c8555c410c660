"""OGB's folders and dataset objects, through the DataModule and the example configs."""

import re
import sys

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch_geometric.data import Data, InMemoryDataset

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.io.memory import source_of_hetero_data
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.models import NodeClassifier, TypedNodeClassifier
from support import ROOT, graphs
from support.commands import scalegnn
from support.marks import long
from support.ogb_folders import write_ogb


def graph_like(name):
    data = graphs.directed(90, 600)
    del data.edge_weight
    if name == "proteins":
        data.x, data.num_nodes = None, 90
        data.y = (
            torch.rand(90, 4, generator=torch.Generator().manual_seed(0)) < torch.tensor([0.5, 0.3, 0.7, 0])
        ).long()
        return data
    del data.edge_attr
    data.y = data.y[:, None]
    if name == "papers100M":
        data.y = data.y.float()
        data.y[:30] = torch.nan
        for split in ("train", "val", "test"):
            data[f"{split}_mask"][:30] = False
    return data


@pytest.mark.parametrize("name", ["arxiv", "proteins", *long("products", "papers100M")])
def test_an_example_config_reports_ogbs_metric(name, tmp_path):
    folder = write_ogb(tmp_path, name, graph_like(name))
    small = "--trainer.accelerator cpu --trainer.max_epochs 2 --trainer.check_val_every_n_epoch 1 --data.batch_size 50"
    strict = "--trainer.strategy.strict true"
    scalegnn(tmp_path, f"fit --config {ROOT}/examples/ogbn_{name}.yaml --data.data {folder} {small} {strict}")
    (checkpoint,) = tmp_path.rglob("best.ckpt")
    done = scalegnn(tmp_path, f"test --data.data {folder} --ckpt_path {checkpoint} --trainer.accelerator cpu")

    (batch,) = ScaleGNNDataModule(folder).test_dataloader()
    module = NodeClassifier.load_from_checkpoint(checkpoint, weights_only=True).eval()
    scores, y = module.predict_step(batch, 0).detach()[batch.test_mask], batch.y[batch.test_mask]
    if name == "proteins":  # The last label never occurs, and OGB leaves such a one out.
        metric, expected = "test_auroc", roc_auc_score(y[:, :3], scores[:, :3])
    else:
        metric, expected = "test_acc", float((scores.argmax(1) == y[:, 0]).float().mean())
        assert scores.size(1) == graphs.CLASSES
    assert float(re.findall(rf"{metric}[ │]+([\d.]+)", done.out)[-1]) == pytest.approx(expected, abs=1e-5)
    assert "ogb" not in sys.modules


def test_the_config_for_a_typed_graph_classifies_its_labelled_type(tmp_path):
    data = graphs.shop()
    data["user"].y, data["tag"].x, data["tag"].num_nodes = data["user"].y[:, None], None, 2
    store = write_store(source_of_hetero_data(data), tmp_path / "store", progress=False).path
    small = "--trainer.accelerator cpu --trainer.max_epochs 2 --data.batch_size 20 --trainer.strategy.strict true"
    config = f"--config {ROOT}/examples/ogbn_mag.yaml --data.data {store}"
    scalegnn(tmp_path, f"fit {config} {small}")
    (checkpoint,) = tmp_path.rglob("best.ckpt")
    done = scalegnn(tmp_path, f"test {config} --ckpt_path {checkpoint} --trainer.accelerator cpu")

    (batch,) = ScaleGNNDataModule(data).test_dataloader()
    module, users = TypedNodeClassifier.load_from_checkpoint(checkpoint, weights_only=True).eval(), batch["user"]
    expected = (module(batch).argmax(1) == users.y[:, 0])[users.test_mask].float().mean()
    assert float(re.findall(r"test_acc[ │]+([\d.]+)", done.out)[-1]) == pytest.approx(float(expected), abs=1e-5)


class NodeProperties(InMemoryDataset):
    """The form of `PygNodePropPredDataset`."""

    def __init__(self):
        super().__init__()
        data = graph_like("papers100M")
        self.data, self.slices = self.collate([Data(data.x, data.edge_index, y=data.y)])

    def get_idx_split(self):
        return {"train": torch.arange(30, 60), "valid": torch.arange(60, 70), "test": torch.arange(70, 90)}


def test_a_dataset_object_brings_its_split():
    (batch,) = ScaleGNNDataModule(NodeProperties(), input_test_nodes=[80]).val_dataloader()
    assert [batch[f"{split}_mask"].nonzero()[0, 0] for split in ("train", "val", "test")] == [30, 60, 80]
    assert batch.y[:30].eq(-1).all() and batch.y[30:].ge(0).all()
