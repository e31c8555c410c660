"""PyTorch Frame's own frames and encoders: the rows are split, wherever a batch has them."""

import sys
from unittest import mock

import cloudpickle
import lightning as L
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torch_frame import NAStrategy, stype
from torch_frame import nn as encoders

from benchmarks import public_projects
from benchmarks.public_projects import relbench
from lightning_scalegnn import NeighborLoader, ScaleGNNStrategy
from lightning_scalegnn.batch import tensors
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.tensor import ShardedTensor
from support import ranks

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The ranks cannot import this file.

ENCODERS = {
    "linear": ("products", stype.numerical, lambda: encoders.LinearEncoder(na_strategy=NAStrategy.MEAN)),
    "stack": ("products", stype.numerical, encoders.StackEncoder),
    "buckets": ("products", stype.numerical, encoders.LinearBucketEncoder),
    "periodic": ("products", stype.numerical, encoders.LinearPeriodicEncoder),
    "excel": ("products", stype.numerical, encoders.ExcelFormerEncoder),
    "categories": ("customers", stype.categorical, encoders.EmbeddingEncoder),
    "times": ("customers", stype.timestamp, encoders.TimestampEncoder),
    "embeddings": ("products", stype.embedding, encoders.LinearEmbeddingEncoder),
    "mean of lists": ("products", stype.multicategorical, encoders.MultiCategoricalEmbeddingEncoder),
    "max of lists": ("products", stype.multicategorical, lambda: encoders.MultiCategoricalEmbeddingEncoder(mode="max")),
}


class Encoding(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        graph, statistics = relbench.shop(relbench.SMALL)
        self.table, self.kind, make = ENCODERS[name]
        columns = {self.kind: graph[self.table].tf.col_names_dict[self.kind]}
        self.encoder = encoders.StypeWiseFeatureEncoder(4, statistics[self.table], columns, {self.kind: make()})
        self.scale = torch.nn.Parameter(torch.ones(4))
        self.seen = []

    def training_step(self, batch):
        frame = batch["frame"] if isinstance(batch, dict) else batch[self.table].tf
        out = self.encoder.encoder_dict[self.kind.value](frame.feat_dict[self.kind]) * self.scale
        self.is_split = isinstance(out, ShardedTensor)
        self.seen.append(made_whole(out).detach())
        return (out + 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def batches(source, table):
    graph, _ = relbench.shop(relbench.SMALL)
    if source == "graphs":
        return relbench.loader(relbench.SMALL, 2)
    if source == "frames":
        return DataLoader([{"frame": graph[table].tf[start:]} for start in (0, 7)], None, collate_fn=dict)
    return NeighborLoader(graph, [4, 4], input_nodes=("customers", torch.arange(40)), batch_size=20, seed=0)


@pytest.mark.parametrize("source", ["graphs", "frames", "neighbourhoods"])
@pytest.mark.parametrize("name", ENCODERS)
def test_encoder_equals_plain_lightning(name, source):
    def fit(strategy):
        module = Encoding(name)
        with mock.patch.object(tensors, "MIN_LENGTH", 40):
            public_projects.trainer(relbench, strategy).fit(module, batches(source, module.table))
        return module.is_split, module.seen, dict(module.named_parameters())

    def check():
        is_split, *got = fit(ScaleGNNStrategy(strict=True, data_parallel=1, shard_tensors=source == "frames"))
        assert is_split
        assert_close(got, list(fit("auto")[1:]), rtol=1e-4, atol=1e-4)

    ranks.run(2, check)
