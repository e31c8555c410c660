"""The cost model, its choices, and `scalegnn plan`."""

import json
import math
import os
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch_geometric.nn as gnn
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.cli import main
from lightning_scalegnn.comm.grid import GridShape
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.loaders.loader import workload_of
from lightning_scalegnn.models import NodeClassifier
from lightning_scalegnn.planner import Cluster, Layer, Model, Workload, choose, estimate, explain, require_fit
from lightning_scalegnn.utils.units import parse_bytes
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import Classifier

PAPERS = "--nodes 111059956 --edges 1615685872 --features 128 --classes 172"


def cluster(ranks=8, ranks_per_host=None, memory=math.inf, device="cpu"):
    return Cluster.of(device, ranks, ranks_per_host or ranks, memory)


def stack(width, layers=3):
    return Model((Layer(width, width, hops=1),) * layers, layers * width * width)


def whole(nodes, edges, features):
    return Workload(nodes, edges, features, nodes)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize(("ranks", "replicas"), [(1, 1), (7, 1), (12, 3), (2048, 16)])
def test_the_grid_uses_every_rank(device, ranks, replicas):
    shape = choose(replicas, Workload(10**7, 10**8, 128, 10**6), stack(128), cluster(ranks, device=device)).shape
    assert (shape.replica_size * shape.data, shape.data) == (ranks, replicas)


def test_traffic_splits_wide_features():
    assert choose(1, whole(10**6, 2 * 10**7, 1024), stack(1024), cluster()).shape.axes == (1, 1, 8)


def test_many_edges_and_narrow_features_split_the_adjacency():
    assert choose(1, whole(10**5, 10**8, 4), stack(4), cluster()).shape.z == 1


def test_the_cost_of_cutting_a_sample_favours_x_over_y():
    assert choose(1, Workload(10**7, 10**10, 64, 10**5), stack(64), cluster(2)).shape.axes == (2, 1, 1)


def test_a_slow_link_between_hosts_costs_only_the_axes_that_cross_it():
    workload, shape = whole(10**6, 10**8, 256), GridShape(1, 1, 4, data=2)
    fast, slow = (replace(cluster(8, 4), bandwidth=rate) for rate in (1e10, 1e8))
    model = replace(stack(256), parameters=0)
    assert estimate(shape, workload, model, slow).seconds == estimate(shape, workload, model, fast).seconds
    across = GridShape(2, 1, 4)
    assert estimate(across, workload, model, slow).seconds > 2 * estimate(across, workload, model, fast).seconds


def test_a_slower_grid_is_chosen_where_the_fastest_does_not_fit():
    workload, model = whole(10**6, 10**9, 256), stack(256)
    slow = replace(cluster(8, 1), bandwidth=1e7)
    fastest = choose(1, workload, model, slow)
    frugal = choose(1, workload, model, replace(slow, memory=0.99 * fastest.memory))
    assert frugal.memory < 0.99 * fastest.memory and frugal.seconds > fastest.seconds


@pytest.mark.parametrize(
    ("heads", "degree", "bandwidth", "axes", "form"),
    [
        (8, 50, 1e8, (1, 1, 8), "z splits the heads"),
        (1, 50, 1e11, (8, 1, 1), "x splits the targets and gathers keys and values"),
    ],
)
def test_attention_takes_the_form_that_suits_its_heads_and_the_link(heads, degree, bandwidth, axes, form):
    model = Model.of(gnn.TransformerConv(256, 256 // heads, heads))
    workload, machines = whole(10**6, degree * 10**6, 256), replace(cluster(8, 1), bandwidth=bandwidth)
    chosen = choose(1, workload, model, machines)
    assert chosen.shape.axes[2] == axes[2]
    assert form in explain(chosen, workload, model, machines)


def test_edge_features_count_in_full_on_every_rank_along_z():
    workload, shape = whole(10**5, 10**8, 64), GridShape(1, 1, 8)
    without, with_features = (
        estimate(shape, workload, Model.of(gnn.GATConv(64, 8, 8, edge_dim=depth)), cluster()).memory
        for depth in (None, 8)
    )
    assert with_features - without > 4 * 8 * 10**8


def test_a_model_is_read_from_its_layers():
    layers = Model.of(gnn.GraphSAGE(-1, 256, 3, 47)).with_features(100).layers
    assert [(layer.width, layer.weights) for layer in layers] == [(100, 2), (256, 2), (47, 2)]
    (gin,), (gat,) = Model.of(gnn.GIN(10, 20, 1)).layers, Model.of(gnn.GATConv(10, 8, heads=4)).layers
    assert (gin.inputs, gin.outputs, gin.is_fused, gat.outputs, gat.is_fused) == (10, 20, True, 32, True)


def predicted_and_counted(grid, build, batch_size):
    generator, nodes = torch.Generator().manual_seed(0), 8000
    pairs = (torch.rand(2, 40_000, generator=generator) ** 2 * nodes).long()  # skewed degrees
    x, y = torch.randn(nodes, 48, generator=generator), torch.randint(5, (nodes,), generator=generator)
    data = Data(x, torch.cat([pairs, pairs.flip(0)], 1), y=y, train_mask=y < 2)
    module, datamodule = Classifier(build()), ScaleGNNDataModule(data, batch_size)
    trainer, readings = trainer_on(grid, max_steps=3, max_epochs=-1, limit_val_batches=0), []
    module.on_train_batch_end = lambda *_: readings.append(trainer.strategy._pool.world.ledger.bytes_sent.total())
    trainer.fit(module, datamodule=datamodule)
    shape = GridShape(*grid, trainer.strategy.data_parallel)
    predicted = estimate(shape, workload_of(trainer.train_dataloader.source, True), Model.of(module), cluster())
    return predicted.bytes_sent, (readings[-1] - readings[0]) / 2


@pytest.mark.parametrize(
    ("grid", "build", "batch_size"),
    [
        ((2, 2, 2), lambda: gnn.GCN(48, 64, 3, 5), None),
        ((8, 1, 1), lambda: gnn.GCN(48, 32, 3, 5), 2000),
        ((1, 2, 2), lambda: gnn.GraphSAGE(48, 64, 3, 5), 2000),
        ((2, 2, 2), lambda: gnn.GAT(48, 64, 2, 5, heads=4), None),
        ((2, 2, 2), lambda: NodeClassifier(48, 5, False, "transformer", 32, 2, dropout=0).net, 2000),
    ],
)
def test_predicted_bytes_are_within_5_percent_of_those_counted(grid, build, batch_size):
    predicted, counted = torch.tensor(ranks.run(8, predicted_and_counted, grid, build, batch_size)).mean(0).tolist()
    assert predicted == pytest.approx(counted, rel=0.05)


def test_each_remedy_for_a_run_that_cannot_fit_does_fit():
    workload, model, machines = whole(10**7, 10**8, 128), stack(256), cluster(memory=2e9)
    with pytest.raises(MemoryError, match=r"10,000,000 nodes at once .* a rank has 2 GB") as refusal:
        require_fit(GridShape(2, 2, 2), workload, model, machines, "batch_size")
    size, more = map(int, re.search(r"`batch_size=(\d+)`; or (\d+) ranks", str(refusal.value)).groups())
    assert estimate(GridShape(2, 2, 2), replace(workload, num_nodes=size), model, machines).memory <= 2e9
    assert choose(1, workload, model, replace(machines, ranks=more)).memory <= 2e9
    assert choose(1, workload, model, replace(machines, ranks=more // 2)).memory > 2e9


@pytest.mark.parametrize(
    ("build", "workload", "memory"),
    [
        (lambda: gnn.SAGEConv(8, 512, aggr="max"), whole(10**4, 10**6, 8), 5e8),
        (lambda: gnn.EdgeConv(torch.nn.Linear(16, 512)), whole(10**4, 10**6, 8), 5e8),  # Its messages take 2 GB.
        (lambda: torch.nn.Embedding(10**6, 100).requires_grad_(False), whole(10**4, 10**5, 8), 5e8),
    ],
)
def test_a_module_that_fits_is_not_refused(build, workload, memory):
    with torch.device("meta"):
        model = Model.of(build())
    require_fit(GridShape(1, 1, 1), workload, model, cluster(1, memory=memory), "batch_size")


def test_a_budget_is_not_ignored_on_the_hope_that_messages_run_in_chunks():
    model, workload = Model.of(gnn.EdgeConv(torch.nn.Linear(16, 512))), whole(10**4, 10**6, 8)
    step = estimate(GridShape(1, 1, 1), workload, model, replace(cluster(1), budget=4e9))
    assert step.offloads and step.memory < 5e8


def fit_in(memory, **loading):
    module, datamodule = Classifier(), ScaleGNNDataModule(graphs.directed(5000, 20_000), **loading)
    with mock.patch.dict(os.environ, SCALEGNN_MEMORY=memory):
        try:
            trainer_on((2, 1, 1), max_steps=1).fit(module, datamodule=datamodule)
        except MemoryError as error:
            return len(module.losses), str(error)
    return len(module.losses), ""


@pytest.mark.parametrize(("loading", "option"), [({}, "`batch_size="), ({"batch_size": 500}, "`eval_batch_size=")])
def test_a_run_that_cannot_fit_fails_on_every_rank_before_its_first_step(loading, option):
    assert all(steps == 0 and option in message for steps, message in ranks.run(2, fit_in, "300kB", **loading))
    assert ranks.run(2, fit_in, "300kB", batch_size=500, eval_batch_size=500) == [(1, "")] * 2


def planned_bandwidth(rank_hosts):
    rank = torch.distributed.get_rank()
    with mock.patch("lightning_scalegnn.comm.hosts.host_name", return_value=rank_hosts[rank]):
        trainer = trainer_on("auto", max_steps=1, limit_val_batches=0)
        trainer.fit(Classifier(), datamodule=ScaleGNNDataModule(graphs.directed()))
    return trainer.strategy._pool._cluster.bandwidth


def test_the_link_is_measured_only_between_hosts_and_all_ranks_get_one_figure():
    assert set(ranks.run(4, planned_bandwidth, "aaaa")) == {cluster().bandwidth}
    (measured,) = set(ranks.run(4, planned_bandwidth, "abac"))
    assert 0 < measured != cluster().bandwidth


def test_plan_says_how_attention_is_split(capsys):
    main(f"plan {PAPERS} --batch-size 1e6 --architecture transformer --heads 8".split())
    assert re.search(r'`grid="auto"` takes \(.*splits the.*, as .*Predicted', capsys.readouterr().out)


def test_plan_prints_a_table_for_stated_sizes(capsys):
    main(f"plan {PAPERS} --batch-size 2e7 --hosts 256 --top 3".split())
    out = capsys.readouterr().out
    grid = re.search(r'^\((\d+), (\d+), (\d+)\).*<- grid="auto"', out, re.MULTILINE).groups()
    assert math.prod(map(int, grid)) == 2048
    assert "200 Gbit/s between hosts" in out


def test_plan_reads_a_store(tmp_path, capsys):
    write_store(source_of_data(graphs.directed()), tmp_path / "store", progress=False)
    main(["plan", str(tmp_path / "store"), "--ranks-per-host", "4", "--json"])
    grids = json.loads(capsys.readouterr().out)["grids"]
    assert len(grids) == 6 and all(grid["fits"] and grid["bytes_sent"] > 0 for grid in grids)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--nodes 10", "Pass `--edges`, `--features`, `--classes`"),
        (f"{PAPERS} --hosts 0", "'0' is not a number above zero"),
        (f"{PAPERS} --data-parallel 3", "must divide the 8 ranks"),
        (f"{PAPERS} --memory lots", "`--memory` is 'lots'"),
        (f"{PAPERS} --memory 16GiB", 'MiB"`; or `batch_size='),
    ],
)
def test_plan_refuses_in_one_message(line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *line.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("text", "size"), [("8GiB", 2**33), ("1.5 mb", 1.5e6), ("2e9", 2e9), ("inf", math.inf)])
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_bytes("size", text) == size
