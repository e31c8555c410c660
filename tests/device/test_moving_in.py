"""A graph moves to a device on all cores, and once for a process. It is never stale, and never outstays its owner."""

import gc
import math
import os
import weakref
from unittest import mock

import lightning as L
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_scalegnn import ScaleGNNDataModule, Walks, release_graphs
from lightning_scalegnn.graph import checksums
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.sampling import Residence, resident
from lightning_scalegnn.sampling.holdings import Holdings
from lightning_scalegnn.sampling.resident_rows import Pinning
from lightning_scalegnn.sampling.writes import Writes
from scalegnn_kernels import sorting
from support import graphs, simulated_ranks
from support.marks import long, needs_triton
from support.training import QUIET, Classifier

pytestmark = needs_triton

DEVICE = "sim:0"
ROW = 5  # It is none of the evenly spaced rows that tell an attribute's version.
WEIGHTED = ("x", "edge_index", "edge_weight")
LOADINGS = {
    "samples": {"batch_size": 34, "eval_batch_size": 34},
    "neighbourhoods": {"batch_size": 20, "num_neighbors": [2, 2], "eval_num_neighbors": [2, 2]},
}


def on_device(function, *args, size=1):
    def run():
        release_graphs()  # These ranks have run other tests.
        return function(*args)

    return simulated_ranks.run(size, run, triton=False)[0]


def trainer(**options):
    from support.simulated_device import SimulatedAccelerator

    options = {"accelerator": SimulatedAccelerator(), "max_epochs": 1, "limit_val_batches": 0} | options
    return L.Trainer(**QUIET | options, strategy="scalegnn", devices=int(os.environ.get("WORLD_SIZE", 1)))


def fit(datamodule, **options):
    torch.manual_seed(0)
    module = Classifier(inputs=WEIGHTED)
    trainer(**options).fit(module, datamodule=datamodule)
    return module.losses


def held():
    return Holdings.of_process(torch.device(DEVICE))


def moves():
    """A patch that notes whatever lasting thing moves in."""
    return mock.patch.object(held(), "put", wraps=held().put)


@pytest.mark.parametrize(
    ("loading", "room", "size"),
    [
        ("samples", "inf", 1),
        ("neighbourhoods", "inf", 1),
        ("samples", "7000", 1),
        pytest.param("samples", "inf", 2, marks=pytest.mark.long),
    ],
)
def test_all_stages_and_a_second_fit_share_one_copy(loading, room, size):
    def run():
        datamodule = ScaleGNNDataModule(graphs.directed(), **LOADINGS[loading])
        with mock.patch.dict(os.environ, SCALEGNN_RESIDENT=room), moves() as put:
            losses = fit(datamodule)
            assert put.call_count >= 4 and held().nbytes > 0
            assert (held().pinned_bytes > 0) == (room != "inf")
            put.reset_mock()
            module = Classifier(inputs=WEIGHTED)
            for stage in ("validate", "test"):
                getattr(trainer(limit_val_batches=1), stage)(module, datamodule=datamodule, verbose=False)
            trainer().predict(module, datamodule=datamodule)
            assert fit(datamodule) == losses
        return [call.args[0].key for call in put.call_args_list]

    assert [key for key in on_device(run, size=size) if "mask" not in str(key)] == []


def test_the_edges_of_walks_stay_too():
    def run():
        datamodule = ScaleGNNDataModule(graphs.directed(), 20, walks=Walks(walk_length=3, context_size=2))
        with moves() as put:
            for _ in range(2):
                residence = Residence.of_run(torch.device(DEVICE), math.inf, Pinning())
                assert datamodule.train_dataloader().source._on_device(residence) is not None
        assert put.call_count == 1 and held().nbytes > 0
        del datamodule, put
        gc.collect()
        assert held().nbytes == 0

    on_device(run)


@pytest.mark.parametrize(
    ("loading", "name", "room"),
    [
        ("samples", "x", "inf"),
        ("samples", "x", "0"),
        *(
            pytest.param(*case, "inf", marks=pytest.mark.long)
            for case in [("samples", "edge_weight"), ("neighbourhoods", "x")]
        ),
    ],
)
def test_a_write_between_two_runs_that_torch_does_not_count_is_seen(loading, name, room):
    def run():
        data = graphs.directed()
        datamodule = ScaleGNNDataModule(data, **LOADINGS[loading])
        with mock.patch.dict(os.environ, SCALEGNN_RESIDENT=room):
            before = fit(datamodule)
            data[name].numpy()[ROW : ROW + (1 if name == "x" else 20)] += 30
            after = fit(datamodule)
            assert after != before and after == fit(ScaleGNNDataModule(data, **LOADINGS[loading]))

    on_device(run)


def test_a_copy_does_not_keep_a_write_that_was_refused_and_undone():
    def run():
        data = graphs.directed()
        graph = MemoryGraph(data)
        slots = range(data.num_nodes)

        def resident_features():
            rows = Residence.of_run(torch.device(DEVICE), math.inf, Pinning()).rows(graph, "x", slots)
            return rows.take(torch.tensor(slots, device=DEVICE)).cpu()

        with mock.patch.object(checksums, "PIECE_BYTES", 256):
            writes = Writes()
            writes.look(graph)
            writes.look(graph)
            before = data.x[ROW].clone()
            data.x.numpy()[ROW] += 30
            resident_features()
            with pytest.raises(RuntimeError, match="through NumPy"):
                writes.finish()
            data.x.numpy()[ROW] = before.numpy()
            Writes().look(graph)
        assert_close(resident_features(), data.x[graph.node_rows(torch.tensor(slots))])

    on_device(run)


@pytest.mark.parametrize("loading", ["samples", *long("neighbourhoods")])
def test_a_graphs_copies_go_with_it_or_on_request(loading):
    def run():
        from support.simulated_device import RUNTIME

        datamodule = ScaleGNNDataModule(graphs.directed(), **LOADINGS[loading])
        graph = weakref.ref(datamodule.train_dataloader().source.graph)
        with mock.patch.dict(os.environ, SCALEGNN_RESIDENT="5500"):
            losses = fit(datamodule, max_steps=1)  # It ends while the next batch is being made.
            assert held().nbytes > 0 and RUNTIME.locked
            release_graphs()
            assert held().nbytes == 0 and not RUNTIME.locked
            assert fit(datamodule, max_steps=1) == losses and RUNTIME.locked
        resident.wait_for_worker("sampler")
        del datamodule
        gc.collect()
        assert graph() is None and not held().contents() and not RUNTIME.locked and not RUNTIME.faults

    on_device(run)


def test_leftovers_make_way():
    def run():
        device = torch.device(DEVICE)
        data = graphs.directed()
        graph, other, slots = MemoryGraph(data), MemoryGraph(data), range(data.num_nodes)

        def start(room, graph=graph):
            residence = Residence.of_run(device, room, Pinning())
            residence.admit(graph, training=True)
            return residence

        start(data.x.nbytes).rows(graph, "x", slots)
        residence = start(data.x.nbytes)
        residence.rows(graph, "x", slots[:40])  # as on another grid
        assert not residence.streamed and residence.used == data.x[:40].nbytes

        residence.rows(graph, "x", slots[20:])  # What the run itself uses stays.
        assert 0 < residence.streamed["`x`"] < 1 and residence.used <= data.x.nbytes
        residence = start(math.inf)
        residence.rows(graph, "x", slots[20:])
        assert not residence.streamed

        residence = start(data.x.nbytes * 2)
        assert residence.used > 0
        residence.make_way(data.x.nbytes * 2)  # as for a large model
        assert residence.used == 0
        for later in (lambda: start(math.inf, other), lambda: start(0)):
            start(math.inf).rows(graph, "x", slots)
            assert later().used == 0

    on_device(run)


def test_a_large_model_and_a_loader_of_the_users_find_no_leftovers_in_their_way():
    def run():
        datamodule = ScaleGNNDataModule(graphs.directed(), 34)
        fit(datamodule, max_steps=1)
        trainer(max_steps=1).fit(Classifier(), DataLoader([graphs.directed()], batch_size=None))
        assert held().nbytes == 0

        fit(datamodule, max_steps=1)
        found = []
        module = Classifier()
        module.configure_optimizers = lambda: found.append(held().nbytes) or torch.optim.SGD(module.parameters(), 0.1)
        with mock.patch("lightning_scalegnn.planner.most_room", return_value=held().nbytes):
            before = held().nbytes
            trainer(max_steps=1).fit(module, datamodule=datamodule)
        assert found[0] <= before - 4 * sum(weight.nbytes for weight in module.parameters())

    on_device(run)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_the_block_moves_in_on_all_cores_and_is_transposed_at_most_once(is_symmetric):
    def run():
        data = graphs.directed()
        if is_symmetric:
            data = type(data)(
                data.x, torch.cat([data.edge_index, data.edge_index.flip(0)], 1), y=data.y, train_mask=data.train_mask
            )
        datamodule = ScaleGNNDataModule(data, 34)
        threads = []
        cut_block, before = resident.cut_block, torch.get_num_threads()
        torch.set_num_threads(3)
        try:
            with (
                mock.patch.object(
                    resident, "cut_block", lambda *args: threads.append(torch.get_num_threads()) or cut_block(*args)
                ),
                mock.patch.object(sorting, "_cursors", wraps=sorting._cursors) as sort,
            ):
                trainer().fit(Classifier(), datamodule=datamodule)
        finally:
            torch.set_num_threads(before)
        whole = [call for call in sort.call_args_list if len(call.args[0]) == data.num_edges]
        assert threads == [3] and len(whole) == (0 if is_symmetric else 1)

    on_device(run)


def test_a_large_tensor_is_uploaded_in_pieces():
    def run():
        from lightning_scalegnn.utils import device as devices

        tensor = torch.randn(50, 7)
        with (
            mock.patch.object(devices, "_UPLOADED_AT_ONCE", 256),
            mock.patch.object(devices, "pinned", wraps=devices.pinned) as pinned,
        ):
            assert_close(devices.upload(tensor, torch.device(DEVICE)).cpu(), tensor)
        assert [call.args[0].nbytes for call in pinned.call_args_list] == [256] * 5 + [120]

    on_device(run)
