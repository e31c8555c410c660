"""What a training step costs the host, counted on the simulated device. No count depends on timing."""

import functools
import gc
import math
import os
from collections import defaultdict
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.session.feed import Feed
from support import graphs, simulated_ranks
from support.graphs import CLASSES, FEATURES
from support.marks import needs_triton, sweep
from support.neighbourhoods import TypedSeeds, timed
from support.training import HIDDEN, QUIET, Classifier, Embedded, Residual

pytestmark = needs_triton
STEPS = 4  # in an epoch. The second is counted.
SAMPLED = {"batch_size": 17}


class Quiet:
    """Its step asks the device for nothing."""

    def training_step(self, batch, _):
        return F.cross_entropy(*self.rows(batch, "train"))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Plain(Quiet, Classifier):
    pass


class WithTable(Quiet, Embedded):
    pass


class Seeds(Plain):
    def rows(self, batch, _):
        return self(batch)[: batch.batch_size], batch.y[: batch.batch_size]


class Typed(Quiet, TypedSeeds):
    pass


class Listed(Plain):
    """With an index list and edges of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ids", torch.tensor([5, 1, 9, -2]))
        self.register_buffer("edges", graphs.directed().edge_index)

    def rows(self, batch, _):
        return self.net(batch.x, self.edges)[self.ids], batch.y[self.ids]


class Linked(Plain):
    def training_step(self, batch, _):
        ends = self(batch)[batch.edge_label_index]
        return F.binary_cross_entropy_with_logits((ends[0] * ends[1]).sum(-1), batch.edge_label)


def three_layers(conv, module=Plain):
    net = Residual(conv, nn.RMSNorm, dropout=0.3)
    net.convs.append(conv(HIDDEN, HIDDEN))
    net.norms.append(nn.RMSNorm(HIDDEN))
    return module(net)


def symmetric():
    data = graphs.directed()
    edges = data.edge_index[:, data.edge_index[0] != data.edge_index[1]]
    masks = {name: data[name] for name in ("train_mask", "val_mask", "test_mask")}
    return type(data)(x=data.x, y=data.y, edge_index=torch.cat([edges, edges.flip(0)], 1), **masks)


WEIGHTED = "x", "edge_index", "edge_weight"
CASES = {
    "gcn": (lambda: three_layers(gnn.GCNConv), symmetric, SAMPLED),
    "gat": (lambda: three_layers(gnn.GATConv), symmetric, SAMPLED),
    "gcn with loops and weights": (lambda: Plain(inputs=WEIGHTED), graphs.directed, SAMPLED),
    "gat with loops and dropout": (
        lambda: Plain(gnn.GATConv(FEATURES, CLASSES, dropout=0.3)),
        graphs.directed,
        SAMPLED,
    ),
    "sage with batch norm": (lambda: Plain(Residual(gnn.SAGEConv, nn.BatchNorm1d)), graphs.directed, SAMPLED),
    "rescaled": (Plain, graphs.directed, SAMPLED | {"rescale": True}),
    "seeds": (Seeds, graphs.directed, SAMPLED | {"seeds_first": True}),
    "table": (WithTable, graphs.directed, SAMPLED),
    "index list": (Listed, graphs.directed, {}),
    "general tier": (lambda: Plain(gnn.EdgeConv(nn.Linear(2 * FEATURES, CLASSES))), graphs.directed, SAMPLED),
    "pairs": (Linked, graphs.directed, {"batch_size": 4, "edge_batch_size": 120, "neg_sampling": "binary"}),
}
HOPS = {"batch_size": 9, "num_neighbors": [3, -1, 2]}
PAIRS = HOPS | {"edge_batch_size": 8, "neg_sampling": "binary"}
NEIGHBOURHOODS = {
    "hops of sage": (lambda: Seeds(Residual(gnn.SAGEConv, dropout=0.3)), graphs.directed, HOPS),
    "hops of weighted gcn": (lambda: Seeds(inputs=WEIGHTED), graphs.directed, HOPS | {"weight_attr": "edge_weight"}),
    "hops of gat in time": (lambda: Seeds(Residual(gnn.GATConv)), timed, HOPS | {"time_attr": "time"}),
    "hops of pairs": (Linked, timed, PAIRS),
    "typed hops": (Typed, graphs.shop, HOPS),
}
BOUNDED = {"batch_size": 4, "num_neighbors": [3, 2, 2], "input_train_nodes": torch.arange(4 * STEPS)}
BOUNDED_PAIRS = {"batch_size": 4, "num_neighbors": [2, 1, 2], "edge_batch_size": 8, "neg_sampling": "binary"}
BOUNDED_HOPS = {
    "three hops of sage": (lambda: three_layers(gnn.SAGEConv, Seeds), symmetric, BOUNDED),
    "three hops in time": (lambda: three_layers(gnn.SAGEConv, Seeds), timed, BOUNDED | {"time_attr": "time"}),
    "three hops of pairs": (lambda: three_layers(gnn.SAGEConv, Linked), timed, BOUNDED_PAIRS),
    "three hops of pairs in time": (
        lambda: three_layers(gnn.SAGEConv, Linked),
        timed,
        BOUNDED_PAIRS | {"time_attr": "time"},
    ),
    "three typed hops": (Typed, graphs.shop, BOUNDED | {"input_train_nodes": ("user", torch.arange(4 * STEPS))}),
    "three hops with replacement": (lambda: three_layers(gnn.SAGEConv, Seeds), symmetric, BOUNDED | {"replace": True}),
}


def large(hub):
    """Its samples have thousands of edges. Node 0 has `hub` more neighbours."""
    generator = torch.Generator().manual_seed(0)
    count = 12_000
    spokes = torch.stack([torch.arange(hub), torch.zeros(hub, dtype=torch.long)])
    edges = remove_self_loops(torch.cat([torch.randint(count, (2, 60_000), generator=generator), spokes], 1))[0]
    split = torch.rand(count, generator=generator)
    return Data(
        x=torch.randn(count, FEATURES, generator=generator),
        y=torch.randint(CLASSES, (count,), generator=generator),
        edge_index=torch.cat([edges, edges.flip(0)], 1),
        train_mask=split < 0.1,
        val_mask=split > 0.9,
    )


LARGE_SAMPLES = {"batch_size": 3000}
LARGE_HOPS = {"batch_size": 128, "num_neighbors": [15, 10, 5], "input_train_nodes": torch.arange(128 * STEPS)}
LARGE = {
    "large gcn": (lambda: three_layers(gnn.GCNConv), lambda: large(0), LARGE_SAMPLES),
    "large gcn with a hub": (lambda: three_layers(gnn.GCNConv), lambda: large(9000), LARGE_SAMPLES),
    "large hops": (lambda: three_layers(gnn.SAGEConv, Seeds), lambda: large(0), LARGE_HOPS),
    "large hops with a hub": (lambda: three_layers(gnn.SAGEConv, Seeds), lambda: large(9000), LARGE_HOPS),
}
ON_ONE_RANK_ONLY = "general tier", "pairs"


def count(name, grid):
    """Each count for a step, and the sorts in the training thread."""
    from support.simulated_device import COUNTS, SimulatedAccelerator

    (build, graph, loading), counts = (CASES | NEIGHBOURHOODS | BOUNDED_HOPS | LARGE)[name], {}

    def note(trainer, *_):
        if trainer.global_step == STEPS:
            COUNTS.clear()
        counts.update({key: value / STEPS for key, value in COUNTS.items()} if trainer.global_step > STEPS else {})

    options = {
        "accelerator": SimulatedAccelerator(),
        "callbacks": L.pytorch.callbacks.LambdaCallback(on_train_batch_end=note),
    }
    options |= {"devices": int(os.environ.get("WORLD_SIZE", 1)), "max_steps": 2 * STEPS, "limit_val_batches": 0}
    trainer = L.Trainer(**QUIET | options, strategy=ScaleGNNStrategy(grid))
    trainer.fit(build(), datamodule=ScaleGNNDataModule(graph(), **loading))
    return counts


def counted(name, grid=(1, 1, 1), replicas=1, triton=False):
    counts = simulated_ranks.run(math.prod(grid) * replicas, count, name, grid, triton=triton)[0]
    return lambda what: counts.get(what, 0), {key: value for key, value in counts.items() if key[0] == "waits"}


@pytest.mark.long
def test_a_gcn_step_has_few_launches_and_sorts_only_the_sample():
    of, _ = counted("gcn", triton=True)
    assert 0 < of("launches") <= 90 and of("sorts") == 1


@pytest.mark.long
def test_a_step_on_neighbourhoods_has_few_launches_one_wait_and_no_sort():
    of, waits = counted("three hops of sage", triton=True)
    assert 0 < of("launches") <= 130 and of("sorts") == 0
    assert of("waits") <= 1, waits


def count_without_interpreting(name):
    """Each launch is counted and skipped, and the torch form gives the result. The interpreter is too slow."""
    from triton.runtime.interpreter import GridExecutor

    from scalegnn_kernels import gpu
    from scalegnn_kernels.gpu.guard import Guard
    from support.simulated_device import _count

    def launch_and_replace(guard, *args):
        if not args[0].is_cpu:
            operation, function = guard.name.split(".")
            getattr(getattr(gpu, operation), function)(*args)
        return guard.reference(*args)

    with (
        mock.patch.object(GridExecutor, "__call__", lambda *_, **__: _count("launches")),
        mock.patch.object(Guard, "__call__", launch_and_replace),
    ):
        return count(name, (1, 1, 1))


LARGE_LAUNCHES = {"large gcn": 95, "large gcn with a hub": 99, "large hops": 134, "large hops with a hub": 143}


@pytest.mark.parametrize("name", LARGE_LAUNCHES)
def test_a_large_graph_takes_the_launches_that_the_docs_say(name):
    [counts] = simulated_ranks.run(1, count_without_interpreting, name)
    assert counts["launches"] == LARGE_LAUNCHES[name]
    assert counts["waits"] == 1


SAMPLERS_LAUNCHES = {
    "three hops in time": 30,
    "three hops of pairs": 27,
    "three hops of pairs in time": 30,
    "three typed hops": 82,
    "three hops with replacement": 27,
}


@pytest.mark.long
@pytest.mark.parametrize("name", SAMPLERS_LAUNCHES)
def test_pairs_types_and_times_take_as_few_launches_of_the_sampler(name):
    """Five for each hop of an edge type, seven for that type's transposes, and a few for each type of nodes."""
    of, waits = counted(name, triton=True)
    assert 0 < of("launches of the sampler") <= SAMPLERS_LAUNCHES[name] and of("sorts") == 0
    # Pairs vary in size, so a later step may merge two weights, and check the product at that width for the first time.
    assert of("waits") - of("waits in the training thread") <= 1, waits


def specialisations(name):
    """For each kernel, with its constants and dtypes, the forms in which a GPU would have compiled it."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction, create_function_from_signature

    backend = make_backend(GPUTarget("cuda", 90, 32))
    interpret = InterpretedFunction.run
    found = defaultdict(set)

    @functools.cache
    def compiled(interpreted):
        kernel = JITFunction(interpreted.fn, **interpreted.kwargs)
        return kernel, create_function_from_signature(kernel.signature, kernel.params, backend)

    def run(interpreted, *args, grid, warmup, **keywords):
        kernel, bind = compiled(interpreted)
        values, specialisation, _ = bind(*args, **keywords)
        pairs = zip(kernel.params, values.values(), strict=True)
        fixed = [value if each.is_constexpr else getattr(value, "dtype", type(value)) for each, value in pairs]
        found[f"{kernel.fn.__module__}.{kernel.fn.__name__}{fixed}"].add(repr(specialisation))
        return interpret(interpreted, *args, grid=grid, warmup=warmup, **keywords)

    with mock.patch.object(InterpretedFunction, "run", run):
        count(name, (int(os.environ.get("WORLD_SIZE", 1)), 1, 1))
    return dict(found)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "size"),
    [("gcn", 1), ("gcn", 2), ("hops of gat in time", 1), ("three hops of pairs", 1), ("typed hops", 1)],
)
def test_no_kernel_compiles_again_for_another_batchs_sizes_or_slices(name, size):
    for found in simulated_ranks.run(size, specialisations, name):
        assert len(found) > 5
        assert {kernel: forms for kernel, forms in found.items() if len(forms) > 1} == {}


@pytest.mark.parametrize("name", CASES)
def test_only_the_samplers_thread_waits_and_once(name):
    of, waits = counted(name)
    assert of("waits") <= 1 and of("waits in the training thread") == 0, waits
    assert of("bytes to the device") <= 1024 or name == "pairs"
    assert of("sorts") <= 1 or name in ("seeds", *ON_ONE_RANK_ONLY)


@sweep([name for name in CASES if name not in ON_ONE_RANK_ONLY], {(2, 2, 1): ["gcn", "gat", "table"]})
def test_a_grid_waits_once_and_has_two_host_collectives(grid, name):
    of, waits = counted(name, grid)
    # Each collective of four ranks is four messages. An epoch has three more, and its end waits for the weights.
    epochs = 1 if name == "index list" else 1 / STEPS
    assert of("host collectives") <= 4 * (2 + 3 * epochs)
    assert of("waits") <= 1 + epochs and of("waits in the training thread") <= epochs, waits


@pytest.mark.parametrize("name", [*NEIGHBOURHOODS, "three hops of pairs"])
def test_a_neighbourhood_waits_once_sorts_nothing_and_uploads_only_its_seeds(name):
    of, waits = counted(name)
    assert of("waits") <= 1 and of("waits in the training thread") == 0, waits
    assert of("bytes to the device") <= 1024 and of("sorts") == 0


def test_a_table_that_replicas_share_makes_no_step_wait():
    of, waits = counted("table", replicas=2)
    assert of("waits in the training thread") <= 2 / STEPS, waits  # An epoch's end compares the ranks' weights.


@pytest.mark.parametrize(
    "name", ["gcn with loops and weights", "seeds", "hops of gat in time", "typed hops", "hops of sage"]
)
@pytest.mark.parametrize("size", [1, 2])
def test_the_step_is_given_every_tensor_that_the_sampler_made(name, size):
    """On a GPU, any other could be overwritten by the next sample while the step still reads it."""

    def run():
        peek, missed = Feed.peek, []

        def checked(feed):
            is_new = feed._future is not None
            prepared = peek(feed)
            if is_new:
                given = {tensor.untyped_storage()._cdata for tensor in prepared.local.on_device}
                missed.extend(t.shape for t in device_tensors(prepared) if t.untyped_storage()._cdata not in given)
            return prepared

        with mock.patch.object(Feed, "peek", checked):
            count(name, (size, 1, 1))
        return missed

    assert simulated_ranks.run(size, run, triton=False) == [[]] * size


def device_tensors(root):
    """Those that `root` refers to, but not through what lasts for the whole run."""
    seen, waiting = set(), [root]
    while waiting:
        if id(value := waiting.pop()) in seen or "Resid" in type(value).__name__ or isinstance(value, type):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield from [] if value.is_cpu else [value]
        elif hasattr(value, "__closure__"):
            waiting += value.__closure__ or ()
        elif not isinstance(value, type(gc)):
            waiting += gc.get_referents(value)
