"""A frame's rows are split. These classes stand in for PyTorch Frame's, which tests/projects runs."""

import copy
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_scalegnn.batch import tensors
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.tensors import PlainTensors
from lightning_scalegnn.tensor import ShardedTensor
from support import graphs
from support.shards import compare, on_ranks


def classes():
    """They are local, so that they travel to the ranks with a test."""

    @dataclass
    class MultiEmbeddingTensor:
        num_rows: int
        num_cols: int
        values: Tensor
        offset: Tensor

        def __getitem__(self, rows):
            return type(self)(len(rows), self.num_cols, self.values[rows], self.offset)

    @dataclass
    class MultiNestedTensor:
        """With one column."""

        num_rows: int
        num_cols: int
        values: Tensor
        offset: Tensor
        device = torch.device("cpu")

        def __getitem__(self, rows):
            lists = self.values.split(self.offset.diff().tolist())
            offset = F.pad(self.offset.diff()[rows].cumsum(0), (1, 0))
            return MultiNestedTensor(len(rows), 1, torch.cat([lists[row] for row in rows]), offset)

        def select(self, index, dim):
            return self.clone()

        def clone(self):
            return MultiNestedTensor(self.num_rows, 1, self.values, self.offset)

        def to(self, device):
            return copy.copy(self)

    @dataclass
    class TensorFrame:
        feat_dict: dict
        col_names_dict: dict
        y: Tensor
        num_rows: int | None = None

        def __len__(self):
            return len(self.y)

        def __getitem__(self, rows):
            return TensorFrame({kind: part[rows] for kind, part in self.feat_dict.items()}, {}, self.y[rows])

        def to(self, *_, **__):
            return self

    return TensorFrame, MultiEmbeddingTensor, MultiNestedTensor


def frame_of(values):
    frame, embeddings, lists = classes()
    count = len(values)
    offset = F.pad((torch.arange(count) % 3).cumsum(0), (1, 0))
    parts = {
        "numbers": values,
        "embeddings": embeddings(count, 1, values.sin(), torch.tensor([0, values.size(1)])),
        "lists": lists(count, 1, torch.arange(int(offset[-1])) % 5, offset),
    }
    return frame(parts, {}, torch.arange(count))


def encoded(bag, frame):
    parts = frame.feat_dict
    column = parts["lists"].select(0, 1)
    assert parts["embeddings"].num_rows == parts["lists"].num_rows == len(frame)
    return parts["numbers"], parts["embeddings"].values, frame.y, bag(column.values + 1, column.offset[:-1])


@pytest.mark.parametrize("nodes", [None, torch.arange(3, 57), torch.tensor([3, 9])])
def test_the_frames_of_a_graphs_nodes_and_edges_are_split(nodes):
    def function(bag, batch):
        outputs = encoded(bag, batch.tf) + (encoded(bag, batch.edge_tf) if batch.num_nodes > 2 else ())
        assert {type(out) for out in outputs} == {type(batch.x)}
        return outputs, made_whole(batch.tf).y

    def check(grid):
        data = graphs.directed()
        data.tf = frame_of(data.x)
        if nodes is None or len(nodes) > 2:
            data.edge_tf = frame_of(data.edge_attr)
        sample = graphs.sample_of(data) if nodes is None else graphs.sample_of(data, nodes, seeds="val_mask")
        assert not compare(grid, sample, function, lambda: nn.EmbeddingBag(6, 3, padding_idx=0), ())

    on_ranks((3, 1, 1), check)


def test_a_frame_among_plain_tensors_is_split_along_its_rows():
    def check(grid):
        torch.manual_seed(0)
        frame = frame_of(torch.randn(30, 50))
        bag = nn.EmbeddingBag(6, 3)
        with mock.patch.object(tensors, "MIN_LENGTH", 20):
            batch, is_split = PlainTensors(bag).sharded({"frame": frame}, grid)
        outputs = encoded(bag, batch["frame"])
        assert is_split and all(isinstance(out, ShardedTensor) and out.rows.size == 10 for out in outputs)
        torch.testing.assert_close(made_whole(outputs), encoded(bag, frame))

    on_ranks((3, 1, 1), check)
