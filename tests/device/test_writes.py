"""A write to the user's `Data` during a run is seen or refused, wherever the run holds a copy."""

import os
from unittest import mock

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.comm import CollectiveError
from lightning_scalegnn.graph import checksums
from lightning_scalegnn.graph.edgeless import Edgeless
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.io.opening import open_graph
from lightning_scalegnn.sampling import writes
from support import graphs, ranks, simulated_ranks
from support.marks import needs_triton
from support.shards import on_ranks, sharded_batch
from support.training import QUIET, Classifier

ROW = 5  # It is none of the evenly spaced rows that are read for each batch.
WAYS = {"the tensor": lambda tensor: tensor, ".data": lambda tensor: tensor.data, "NumPy": torch.Tensor.numpy}
WHOLE, SAMPLES = {}, {"batch_size": 34}
NEIGHBOURS = {"batch_size": 12, "num_neighbors": [3, 3], "weight_attr": "edge_weight"}


def losses(strategy, is_simulated, loading, way, hook="on_train_epoch_end", name="x", writers=None):
    torch.manual_seed(0)
    data, module = graphs.directed(), Classifier(inputs=("x", "edge_index", "edge_weight"))

    def write(trainer, *_):
        if way is not None and (writers is None or trainer.global_rank in writers):
            values = WAYS[way](data[name])
            values[ROW] = ~values[ROW] if name.endswith("mask") else values[ROW] + 30

    options = {"max_epochs": 3, "limit_val_batches": 0, "devices": int(os.environ.get("WORLD_SIZE", 1))}
    if is_simulated:
        from support.simulated_device import SimulatedAccelerator

        options["accelerator"] = SimulatedAccelerator()
    callback = L.pytorch.callbacks.LambdaCallback(**{hook: write})
    trainer = L.Trainer(**QUIET | options, strategy=strategy, callbacks=callback)
    trainer.fit(module, datamodule=ScaleGNNDataModule(data, **loading))
    return module.losses


def assert_seen(run, size, is_simulated, loading, way, *args):
    [expected] = ranks.run(1, losses, "auto", False, loading, "the tensor", *args)
    [unwritten] = ranks.run(1, losses, "auto", False, loading, None)
    assert expected != pytest.approx(unwritten, abs=1e-3)
    for got in run(size, losses, "scalegnn", is_simulated, loading, way, *args):
        assert_close(got, expected, rtol=1e-4, atol=1e-4)


def on_device(*args):
    return simulated_ranks.run(*args, triton=False)


@needs_triton
@pytest.mark.parametrize(
    ("loading", "way", "hook", "name"),
    [
        (SAMPLES, "NumPy", "on_train_epoch_end", "x"),
        (SAMPLES, "NumPy", "on_train_batch_end", "x"),
        (SAMPLES, ".data", "on_train_batch_end", "edge_weight"),
        (SAMPLES, "NumPy", "on_train_batch_end", "train_mask"),
        (NEIGHBOURS, "NumPy", "on_train_epoch_end", "edge_weight"),
        (WHOLE, ".data", "on_train_epoch_end", "x"),
        (WHOLE, "NumPy", "on_train_epoch_end", "train_mask"),
    ],
)
def test_a_write_to_one_row_reaches_the_device(loading, way, hook, name):
    assert_seen(on_device, 1, True, loading, way, hook, name)


@pytest.mark.parametrize(
    ("size", "way", "name"), [(1, "the tensor", "x"), (1, "NumPy", "edge_weight"), (2, ".data", "train_mask")]
)
def test_a_write_reaches_the_whole_graphs_shares_on_a_cpu(size, way, name):
    assert_seen(ranks.run, size, False, WHOLE, way, "on_train_epoch_end", name)


@pytest.mark.parametrize(("seeds_first", "name"), [(False, "train_mask"), (True, "train_mask"), (False, "x")])
def test_a_write_in_mid_epoch_reaches_the_sample_that_was_made_ahead(seeds_first, name):
    loading = {"batch_size": 23, "seeds_first": seeds_first}
    assert_seen(ranks.run, 2, False, loading, "the tensor", "on_train_batch_end", name)


@pytest.mark.parametrize("name", ["edge_weight", "edge_time"])
def test_a_write_to_a_few_of_the_weights_or_times_steers_the_sampler_on_a_cpu(name):
    def edges(way, hook):
        data, seen = graphs.directed(), []
        data.edge_time = torch.zeros(data.num_edges, dtype=torch.long)
        unprobed = torch.arange(data.num_edges) % (data.num_edges // 16) > 0

        def write(*_):
            WAYS[way](data[name])[unprobed] = 0 if name == "edge_weight" else 9

        note = {"on_train_batch_start": lambda _, __, batch, ___: seen.append(batch.num_edges), hook: write}
        loading = {"weight_attr": name} if name == "edge_weight" else {"time_attr": name}
        if name == "edge_time":
            loading |= {"input_train_nodes": list(range(24)), "input_train_time": [0] * 24}
        callback = L.pytorch.callbacks.LambdaCallback(**note)
        trainer = L.Trainer(**QUIET, max_epochs=2, limit_val_batches=0, strategy="scalegnn", callbacks=callback)
        trainer.fit(Classifier(), ScaleGNNDataModule(data, 8, num_neighbors=[3], **loading))
        return seen

    expected = edges("the tensor", "on_train_epoch_end")
    assert edges("NumPy", "on_train_epoch_end") == expected and expected[-1] < expected[0] / 2
    with pytest.raises(RuntimeError, match=f"`{name}` was written to through NumPy"):
        edges("NumPy", "on_train_batch_end")


@pytest.mark.parametrize(("loading", "way"), [(WHOLE, "the tensor"), (SAMPLES, "NumPy")])
def test_a_write_on_one_rank_is_refused_on_all(loading, way):
    def run():
        with pytest.raises(RuntimeError, match="make the same write on all"):
            losses("scalegnn", False, loading, way, writers=[0])

    ranks.run(2, run)


def test_ranks_that_write_different_values_to_a_batchs_array_are_refused():
    def run(grid):
        x = sharded_batch(graphs.directed(), grid).x * 1
        x.numpy()[ROW] = grid.replica.rank
        with pytest.raises(RuntimeError, match=r"At .*:\d+, .* same write on all ranks"):
            x.sum()

    on_ranks((2, 1, 1), run)


class WritesAlone(Classifier):
    def training_step(self, batch, index):
        array = batch.x.numpy()
        if self.global_rank == 0:
            array[ROW] = 0
        return super().training_step(batch, index)


@pytest.mark.long
def test_a_write_to_a_batchs_array_or_to_a_mask_on_one_rank_ends_the_run():
    def run():
        with pytest.raises(CollectiveError, match="any write to such an array"):
            L.Trainer(**QUIET, strategy="scalegnn", devices=2).fit(WritesAlone(), ScaleGNNDataModule(graphs.directed()))
        with pytest.raises(CollectiveError, match="to the graph's masks"):
            losses("scalegnn", False, {"batch_size": 12}, "the tensor", "on_train_batch_end", "train_mask", [0])

    ranks.run(2, run)


@needs_triton
def test_a_write_that_no_step_found_is_refused_before_the_run_returns():
    def run():
        with (
            mock.patch.object(checksums, "PIECE_BYTES", 1),
            mock.patch("lightning_scalegnn.session.batches.PIECES_BEFORE_A_PASS", 0),
            pytest.raises(RuntimeError, match=r"`x` was written to through NumPy .* `data.x\[rows\] = values`"),
        ):
            losses("scalegnn", True, SAMPLES, "NumPy")

    on_device(1, run)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([8, 100, 10_000]),
    st.lists(st.integers(1, 70), min_size=2, max_size=9),
    st.integers(0, 66),
    st.sampled_from(list(WAYS)),
    st.data(),
)
def test_no_step_uses_old_values_in_a_run_that_ends_well(piece_bytes, looks, row, way, draws):
    x = torch.rand(3, 67).t()
    graph, watch = MemoryGraph(Data(x=x)), writes.Writes()
    written_before = draws.draw(st.integers(1, len(looks) - 1))
    copy, version, is_stale = x.clone(), graph.version_of("x"), False
    with mock.patch.object(checksums, "PIECE_BYTES", piece_bytes):
        try:
            for step, pieces in enumerate(looks):
                if step == written_before:
                    WAYS[way](x)[row, 1] += 1
                if watch.look(graph, pieces):
                    assert graph.version_of("x") != version
                    copy = x.clone()
                is_stale |= not torch.equal(copy, x)
            watch.finish()
        except RuntimeError as error:
            assert "`x` was written to" in str(error) and way != "the tensor" and piece_bytes < x.nbytes
        else:
            assert not is_stale


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["edge_index", "edge_label_index", "x"])
def test_a_write_to_what_was_indexed_is_refused(name, way):
    data = Data(x=torch.eye(3).to_sparse_csr(), edge_index=torch.tensor([[0, 1], [1, 2]]))
    data.edge_label_index = data.edge_index.clone()
    graph, watch = open_graph(data), writes.Writes()
    watch.look(graph)
    WAYS[way](data.x.values() if name == "x" else data[name][0])[0] = 2
    with pytest.raises(RuntimeError, match=f"`{name}` was written to .* Make a new"):
        watch.look(graph)


def test_the_degrees_for_rescale_follow_a_write_to_the_weights():
    data, slots = graphs.directed(), torch.arange(67)
    graph = MemoryGraph(data)
    before = graph.degrees(slots, "edge_weight", outgoing=False)
    data.edge_weight.mul_(2)
    assert_close(graph.degrees(slots, "edge_weight", outgoing=False), 2 * before)


@pytest.mark.parametrize("way", WAYS)
def test_a_write_is_seen_in_a_graph_that_is_evaluated_without_its_edges(way):
    data = graphs.directed()
    graph, seen = Edgeless(open_graph(data)), writes.Writes()
    assert seen.look(graph) == []
    version = graph.version_of("x")
    WAYS[way](data.x)[ROW] += 30
    assert seen.look(graph) == ["x"] and graph.version_of("x") != version
