"""What a device has no room for, it reads from the host's pinned memory. Where none is to be had, the host gathers."""

import gc
import math
import os
from contextlib import contextmanager
from unittest import mock

import lightning as L
import pytest
import torch
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, release_graphs
from lightning_scalegnn.graph import Attribute, Graph, Kind
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.opening import open_graph
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.paging import Offloader, pinned
from lightning_scalegnn.sampling import Residence
from lightning_scalegnn.sampling.resident_rows import GatheredRows, PinnedRows, Pinning
from lightning_scalegnn.utils import page_locks
from support import graphs, simulated_ranks
from support.marks import needs_triton
from support.training import QUIET, Classifier

pytestmark = needs_triton

DEVICE = "sim:0"
SLOTS = range(9, 60)
ANY = Pinning(math.inf)


def on_device(function, *args, size=1, triton=True):
    def run():
        from support.simulated_device import RUNTIME

        release_graphs()  # These ranks have run other tests.
        result = function(*args)
        release_graphs()
        assert not RUNTIME.faults and not RUNTIME.locked
        return result

    return simulated_ranks.run(size, run, triton=triton)[0]


def read(graph, name, room, pinning=ANY, slots=SLOTS):
    """Check some rows. Returns the residence, their form, and what a second read of them costs."""
    from support.simulated_device import COUNTS

    residence = Residence(torch.device(DEVICE), room, pinning)
    rows = residence.rows(graph, name, slots)
    wanted = torch.randint(slots.start, slots.stop, (80,))
    on_the_device = wanted.to(DEVICE)
    expected = graph.take(name, graph.node_rows(wanted))
    assert_close(rows.take(on_the_device, lambda: wanted).cpu(), expected, rtol=0, atol=0)
    assert residence.used <= room
    COUNTS.clear()
    rows.take(on_the_device, lambda: wanted)
    return residence, type(rows), {what: count for what, count in COUNTS.items() if isinstance(what, str)}


def stored(folder, **options):
    return write_store(source_of_data(graphs.directed()), folder / "store", progress=False, **options).path


def test_an_attribute_of_any_dtype_takes_one_launch_and_nothing_else():
    def run():
        data = graphs.directed()
        data.codes = torch.randint(100, (67, 3, 5), dtype=torch.uint8)
        data.halves = data.x.bfloat16()
        graph = MemoryGraph(data)
        for name in ("x", "y", "train_mask", "codes", "halves"):
            for share in (0, 0.9):
                residence, form, costs = read(graph, name, share * data[name][:51].nbytes)
                assert form is PinnedRows and costs == {"launches": 1}, name
                assert (residence.streamed[f"`{name}`"] > 0) == (share > 0 and name != "train_mask")

        graph.attributes["series"] = Attribute(Kind.NODE, torch.randn(2, 67, 3), 1)
        assert read(graph, "series", 800)[1] is PinnedRows

    on_device(run)


def test_only_what_the_cache_lacks_is_pinned_and_at_its_exact_size():
    def run():
        from support.simulated_device import RUNTIME

        data = graphs.directed()
        graph = MemoryGraph(data)
        residence, *_ = read(graph, "x", 2200, slots=range(67))
        cached = round(residence.streamed["`x`"] * 67)
        assert list(RUNTIME.locked.values()) == [data.x[cached:].nbytes]

        # The cache has the training nodes, and then those with the most edges.
        is_cached = residence.rows(graph, "x", range(67))._rows._places.cpu() >= 0
        is_training = graph.take("train_mask", graph.node_rows(torch.arange(67)))
        degrees = graph.adjacency.indptr.diff()
        assert is_cached[is_training].all() and is_cached.sum() == cached
        assert degrees[is_cached & ~is_training].min() >= degrees[~is_cached].max()

    on_device(run)


def test_a_hosts_ranks_lock_a_stores_own_pages_if_the_driver_lets_them(tmp_path):
    def run(path):
        from support.simulated_device import RUNTIME

        graph = open_graph(path)
        file = graph.tensor("x")
        shared = Pinning(file.nbytes / 8, ranks=8)
        # Two grids' ranges overlap, and pages cannot be locked twice.
        reads = [read(graph, "x", room, shared, slots) for room, slots in ((800, SLOTS), (0, range(5, 67)))]
        assert RUNTIME.locked == {file.data_ptr(): file.nbytes}
        assert [each[1:] for each in reads] == [(PinnedRows, {"launches": 1})] * 2  # with the widening to float32
        del reads
        with mock.patch.object(RUNTIME, "locks_read_only", False):
            _residence, form, _ = read(graph, "x", 800, Pinning(math.inf, ranks=8))
            assert form is PinnedRows and file.data_ptr() not in RUNTIME.locked

    on_device(run, stored(tmp_path, dtype="fp16"))


def test_the_host_gathers_what_cannot_be_pinned():
    def run():
        from support.simulated_device import RUNTIME

        graph = MemoryGraph(graphs.directed())
        assert read(graph, "x", 900, Pinning(100))[1] is GatheredRows
        with mock.patch.object(RUNTIME, "limit", 100):  # The driver's refusal must not fail the next launch.
            assert read(graph, "x", 900)[1] is GatheredRows
        with mock.patch.object(page_locks, "can_lock", return_value=False):
            assert read(graph, "x", 0)[1] is GatheredRows

    on_device(run)


def test_a_later_run_that_may_pin_no_longer_gathers_and_one_that_may_not_unpins():
    def run():
        graph = MemoryGraph(graphs.directed())
        forms = []
        for pinning in (Pinning(0), ANY, Pinning(0)):
            residence = Residence.of_run(torch.device(DEVICE), 900, pinning)
            residence.admit(graph, training=False)  # as for a sanity check
            residence.rows(graph, "x", SLOTS)
            residence.admit(graph, training=True)
            forms.append(type(residence.rows(graph, "x", SLOTS)))
        assert forms == [GatheredRows, PinnedRows, GatheredRows]

    on_device(run)


@contextmanager
def features_read_by_the_host():
    names, take = [], Graph.take_as_held

    def noted(graph, name, rows, *args):
        names.extend([name] if len(rows) else [])
        return take(graph, name, rows, *args)

    with mock.patch.object(Graph, "take_as_held", noted):
        yield names


def train(loading, variables, **strategy):
    """The losses, what the run says, and the attributes that the host gathers in the second epoch."""
    from support.simulated_device import SimulatedAccelerator

    torch.manual_seed(0)
    module = Classifier(inputs=("x", "edge_index", "edge_weight"))
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("lightning_scalegnn.session.report.Report.__init__", saying(said := [])),
        features_read_by_the_host() as names,
    ):
        forget = L.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: names.clear())
        options = {"accelerator": SimulatedAccelerator(), "max_epochs": 2, "limit_val_batches": 0, "callbacks": forget}
        size = int(os.environ.get("WORLD_SIZE", 1))
        trainer = L.Trainer(**QUIET | options, strategy=ScaleGNNStrategy((size, 1, 1), **strategy), devices=size)
        trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed(), **loading))
    return module.losses, " ".join(said), set(names) & {"x", "y", "edge_weight"}


def saying(said):
    from lightning_scalegnn.session.report import Report

    start = Report.__init__
    return lambda report, _, *args: start(report, said.append, *args)


@pytest.mark.parametrize(
    ("loading", "room", "size"),
    [
        ({"batch_size": 34}, "7000", 1),
        ({"batch_size": 20, "num_neighbors": [2, 2]}, "4500", 1),
        pytest.param({"batch_size": 34}, "4000", 2, marks=pytest.mark.long),
    ],
)
def test_training_gathers_nothing_on_the_host_and_gives_the_same_losses(loading, room, size):
    def run():
        expected, said, gathered = train(loading, {})
        assert "too little room" not in said and not gathered
        losses, said, gathered = train(loading, {"SCALEGNN_RESIDENT": room})
        assert losses == expected and not gathered
        losses, said_without, gathered = train(loading, {"SCALEGNN_RESIDENT": room, "SCALEGNN_PINNED": "0"})
        assert losses == expected and "x" in gathered
        return said, said_without

    said, said_without = on_device(run, size=size, triton=False)
    assert "% of `x`, and streams the rest from pinned host memory" in said and "pinned" not in said_without


def test_offloaded_tensors_get_buffers_of_about_their_size():
    def run():
        from support.simulated_device import RUNTIME

        offloader = Offloader.of(1000, torch.device(DEVICE), "")
        values = torch.randn(1025, 4)
        with mock.patch.object(pinned, "_LEAST_BYTES", 1024):
            for rows in (1025, 1040, 990):  # Samples differ a little, and share one buffer.
                slow = offloader.empty((rows, 4), torch.float32)
                assert offloader.load(slow.fill_(rows)).cpu().eq(rows).all()
                del slow
                [nbytes] = RUNTIME.locked.values()
                assert nbytes < 1.1 * values.nbytes
            kept = offloader.stow(values)
            assert RUNTIME.use(kept) and torch.equal(kept, values)
            with mock.patch.object(RUNTIME, "limit", 0):
                assert offloader.empty((5000,), torch.float32).shape == (5000,)
            offloader.close()
            assert len(RUNTIME.locked) == 1
            del kept
            gc.collect()

    on_device(run)


@pytest.mark.long
def test_training_under_a_budget_gives_the_same_losses_in_those_buffers():
    def run():
        expected, _, _ = train({}, {}, memory_budget=8000)
        with (
            mock.patch.object(pinned, "_LEAST_BYTES", 64),
            mock.patch.object(page_locks, "lock", wraps=page_locks.lock) as lock,
        ):
            assert train({}, {}, memory_budget=8000)[0] == expected and lock.called
        del lock
        gc.collect()

    on_device(run, triton=False)


def test_the_simulated_device_holds_a_caller_to_cudas_rules():
    def run():
        from scalegnn_kernels.gather import gpu
        from support import simulated_runtime
        from support.simulated_device import RUNTIME

        table = torch.frombuffer(page_locks.new_pages(64), dtype=torch.int32).view(4, 4)
        ids = torch.tensor([2], device=DEVICE)
        with pytest.raises(ValueError, match="not locked"):
            gpu.gather(ids, 0, None, None, table)
        assert RUNTIME.cudaHostRegister(table.data_ptr(), 64, 0) == 0
        assert RUNTIME.cudaHostRegister(table.data_ptr() + 8, 8, 0) == simulated_runtime.ALREADY_REGISTERED
        with pytest.raises(RuntimeError, match="CUDA error 712"):
            ids + 1
        gpu.gather(ids, 0, None, None, table)
        RUNTIME.cudaHostUnregister(table.data_ptr())
        assert "may be using it" in RUNTIME.faults.pop()

    on_device(run)
