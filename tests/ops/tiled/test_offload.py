"""`memory_budget` through a real Trainer, its tiles, and its scratch files."""

import errno
import gc
import math
import os
import re
import resource
import signal
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import scalegnn_kernels as kernels
from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.layers.edges import Edges
from lightning_scalegnn.ops.chunked import products as chunk_products
from lightning_scalegnn.ops.chunked.rows import map_rows
from lightning_scalegnn.ops.tiled.spmm import multiply
from lightning_scalegnn.paging import Paged, loaded, paged
from lightning_scalegnn.paging import offloader as offloaders
from lightning_scalegnn.session.batches import made_whole
from scalegnn_kernels.dense import function as dense
from scalegnn_kernels.product import panels
from support import graphs, ranks
from support.shards import make_grid, on_ranks, sharded_batch
from support.trainers import trainer_on
from support.training import Classifier, Residual, assert_same, on_grid

MODULES = {
    "gcn with dropout": lambda: Classifier(Residual(dropout=0.3), ("x", "edge_index", "edge_weight")),
    "sage with batch norm": lambda: Classifier(Residual(gnn.SAGEConv, nn.BatchNorm1d)),
    "gat with dropout": lambda: Classifier(Residual(lambda *sizes: gnn.GATConv(*sizes, 3, concat=False, dropout=0.3))),
    "max": lambda: Classifier(Residual(lambda *sizes: gnn.GraphConv(*sizes, aggr="max"))),
}


@pytest.mark.parametrize(
    ("name", "grid", "loading"),
    [
        pytest.param("gcn with dropout", (2, 2, 2), {}, marks=pytest.mark.long),
        ("gcn with dropout", (1, 1, 1), {"batch_size": 40}),
        ("sage with batch norm", (1, 3, 1), {}),
        ("gat with dropout", (3, 1, 1), {}),
        pytest.param("gat with dropout", (2, 2, 2), {}, marks=pytest.mark.long),
        ("max", (3, 1, 1), {"batch_size": 40}),
    ],
)
def test_results_equal_those_in_memory(name, grid, loading):
    """The weights include batch norm's running statistics, which a second update would change."""
    [expected] = on_grid((1, 1, 1), MODULES[name], graphs.directed(), loading, max_epochs=1)
    assert_same(
        on_grid(grid, MODULES[name], graphs.directed(), loading, {"memory_budget": "8KiB"}, max_epochs=1), expected
    )


class Watching(Classifier):
    def training_step(self, batch, index):
        self.was_paged = isinstance(batch.x.to_local(), Paged)
        return super().training_step(batch, index)


def fit(module=None, strategy=None, grid=(1, 1, 1), **options):
    module = module or Watching()
    trainer = trainer_on(grid, strategy, max_epochs=1, **options)
    trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed()))
    return module, trainer.strategy._pool.offloader


def test_an_ample_budget_changes_nothing():
    module, offloader = fit(strategy={"memory_budget": "1GiB"})
    assert not module.was_paged and not offloader.moved
    module, offloader = fit(strategy={"memory_budget": 8000})
    assert module.was_paged and offloader.moved["bytes"] > 0


def test_each_batch_is_judged_by_itself():
    class Looking(Classifier):
        def validation_step(self, batch, *_):
            self.losses.append(isinstance(batch.x.to_local(), Paged))

    module = Looking()
    trainer_on((1, 1, 1), {"memory_budget": 100_000}).validate(
        module, DataLoader([graphs.directed(n, n) for n in (20, 2000, 20)])
    )
    assert module.losses == [False, True, False]


def test_the_smallest_of_unequal_budgets_holds():
    def budget():
        return fit(strategy={"memory_budget": [None, 8000, "1GiB"][int(os.environ["RANK"])]}, grid=(3, 1, 1))[1].budget

    assert ranks.run(3, budget) == [8000] * 3


@pytest.mark.parametrize("budget", [3000, 40_000])
def test_writes_mean_what_they_do_in_memory(budget):
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1), budget))
    first, second = (torch.zeros_like(batch.x).requires_grad_() for _ in range(2))
    ((first + second) * batch.x).sum().backward()
    first.grad.zero_()
    assert_close(made_whole(second.grad), graphs.directed().x)
    F.dropout(second * 2, inplace=True).square().sum().backward()
    h = second * 2
    out = nn.BatchNorm1d(graphs.FEATURES)(h)
    h.mul_(3)
    with pytest.raises(RuntimeError, match="inplace operation"):
        out.square().sum().backward()


def test_too_small_a_budget_names_the_least_that_works():
    def refusal():
        with pytest.raises(ValueError, match="too little") as error:
            fit(strategy={"memory_budget": 100}, grid=(3, 1, 1))
        return int(re.search(r"memory_budget=(\d+)", str(error.value))[1])

    [least] = set(ranks.run(3, refusal))
    assert fit(strategy={"memory_budget": least})[0].losses
    with pytest.raises(ValueError, match=f"memory_budget={least}"):
        fit(strategy={"memory_budget": least - 1})


@pytest.mark.parametrize("budget", ["8 gigs", "", "-1GB", 0, -5, 0.5, True, math.nan, [8]])
def test_an_unreadable_budget_is_refused(budget):
    with pytest.raises(ValueError, match=r"`memory_budget` is .*8GiB"):
        ScaleGNNStrategy(memory_budget=budget)


def test_the_planner_names_a_budget_that_works(monkeypatch):
    monkeypatch.setenv("SCALEGNN_MEMORY", "28kB")
    with pytest.raises(MemoryError) as error:
        fit()
    assert fit(strategy={"memory_budget": re.search('memory_budget="(.*?)"', str(error.value))[1]})[0].was_paged


def test_a_folder_that_one_rank_lacks_stops_all(tmp_path):
    def attempt():
        folder = tmp_path / "missing" if os.environ["RANK"] == "1" else tmp_path
        with pytest.raises(FileNotFoundError, match=r"On rank 1, .*missing.*Set `offload_dir`"):
            fit(strategy={"memory_budget": 8000, "offload_dir": folder}, grid=(3, 1, 1))

    ranks.run(3, attempt)


def open_scratch_files(folder):
    gc.collect()
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path):
    def attempt():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            with pytest.raises(OSError, match="could not put a scratch file of") as error:
                fit(strategy={"memory_budget": 8000, "offload_dir": tmp_path})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return error.value.errno

    assert ranks.run(1, attempt) == [errno.EFBIG]
    assert not list(tmp_path.iterdir())


def test_scratch_files_have_no_name_and_end_with_the_run(tmp_path):
    class Looking(Classifier):
        def on_train_batch_end(self, *_):
            self.seen = open_scratch_files(tmp_path), list(tmp_path.iterdir())

    mapped, named = fit(Looking(), {"memory_budget": 8000, "offload_dir": tmp_path})[0].seen
    assert mapped and all(line.endswith("(deleted)") for line in mapped) and not named
    assert not open_scratch_files(tmp_path)


def test_a_long_pass_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(offloaders, "_QUIET_SECONDS", -1)
    fit(strategy={"memory_budget": 8000}, enable_progress_bar=True)
    assert re.search(r"Product: .*chunk", capsys.readouterr().err)


def product_on_tiles(grid, edge_index, num_nodes, width):
    """Checks the product and its gradient. Returns the tiling."""
    x = torch.randn(num_nodes, width, generator=torch.Generator().manual_seed(0))
    batch = sharded_batch(Data(x=x, edge_index=edge_index), grid)
    block, rows = Edges(batch.edge_index, None, batch.x.rows, batch.x.rows).pattern(), batch.x.requires_grad_()
    out = rows.like(multiply(block, rows.to_local()))
    (gradient,) = torch.autograd.grad(out, rows, out.detach())
    expected = torch.zeros_like(x).index_add_(0, edge_index[1], x[edge_index[0]])
    assert_close(made_whole(out), expected, rtol=1e-4, atol=1e-3)
    assert_close(
        made_whole(gradient),
        torch.zeros_like(x).index_add_(0, edge_index[0], expected[edge_index[1]]),
        rtol=1e-4,
        atol=1e-2,
    )
    [[tiling]] = block.tilings.values()
    return tiling


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(0, 200), st.sampled_from([1, 7, 100]), st.integers(32, 400), st.integers(0, 99))
def test_tiles_cover_any_graph(num_nodes, num_edges, width, rows_in_budget, seed):
    ends = torch.rand(2, num_edges, generator=torch.Generator().manual_seed(seed)) ** 3
    product_on_tiles(make_grid((1, 1, 1), 4 * width * rows_in_budget), (ends * num_nodes).long(), num_nodes, width)


@pytest.mark.parametrize("axes", [(1, 1, 1), (1, 2, 1)])
def test_tiles_that_are_multiplied_in_panels_give_the_same(axes):
    def in_panels(grid):
        ends = torch.randint(300, (2, 9000), generator=torch.Generator().manual_seed(0))
        with (
            mock.patch.object(panels, "_CACHE_BYTES", 300 * 4 * panels.WIDTH // 8),
            mock.patch.object(panels, "_by_panel", wraps=panels._by_panel) as by_panel,
        ):
            product_on_tiles(grid, ends, 300, 8 * panels.WIDTH)
        return {call.kwargs["writes_back"] for call in by_panel.call_args_list}

    assert on_ranks(axes, in_panels, budget=200_000) == [{False, True}] * math.prod(axes)


def test_a_hub_is_split():
    spokes = torch.arange(1, 1000)
    tiling = product_on_tiles(make_grid((1, 1, 1), 16_000), torch.stack([spokes, spokes * 0]), 1000, 16)
    assert max(sum(piece.side.counts) for piece in tiling.pieces) * 64 <= 16_000 * offloaders.PIECE
    assert tiling.offloader.moved["source rows"] <= 1000


def communities(count=16, size=100, degree=8):
    generator = torch.Generator().manual_seed(0)
    targets = torch.arange(count * size).repeat(degree)
    return torch.stack([targets // size * size + torch.randint(size, targets.shape, generator=generator), targets])


def test_chunks_follow_communities_and_keep_shared_rows():
    """Slots are scattered, so chunks of consecutive ones would each name most of the 1,600 nodes."""
    tiling = product_on_tiles(make_grid((1, 1, 1), 64_000), communities(), 1600, 16)
    assert len(tiling.chunks) >= 4 and tiling.offloader.moved["source rows"] < 2 * 1600
    assert any(piece.own is None for piece in tiling.pieces)


def test_a_row_leaves_the_slow_tier_once_for_all_ranks():
    def fetched(grid):
        everything = torch.cartesian_prod(torch.arange(90), torch.arange(90)).t()
        tiling = product_on_tiles(grid, everything, 90, 4)
        return len(tiling.chunks), tiling.offloader.moved["source rows"]

    for chunks, rows in on_ranks((3, 1, 1), fetched, budget=4000):
        assert 30 <= rows <= chunks * 30


def test_chunks_are_balanced_despite_hubs():
    generator = torch.Generator().manual_seed(0)
    ends = torch.rand(2, 30_000, generator=generator) ** torch.tensor([[1], [3]])
    tiling = product_on_tiles(make_grid((1, 1, 1), 64_000), (ends * 2000).long(), 2000, 16)
    edges = torch.tensor([sum(len(t.entries) for p in chunk.pieces for t in p.tiles) for chunk in tiling.chunks])
    assert len(edges) > 3 and edges.max() < 1.25 * edges.float().mean()


def test_a_narrow_result_without_gradient_is_kept_and_others_are_made_again(monkeypatch):
    def products(is_frozen):
        calls, plain = [], kernels.linear
        batch = sharded_batch(
            Data(x=torch.ones(40, 64), edge_index=torch.zeros(2, 0).long()), make_grid((1, 1, 1), 2048)
        )
        first, second = nn.Linear(64, 16).requires_grad_(not is_frozen), nn.Linear(16, 3)
        with monkeypatch.context() as patch:
            patch.setattr(
                kernels,
                "linear",
                lambda x, weight, bias: calls.append(len(x) * (len(weight) == 16)) or plain(x, weight, bias),
            )
            second(first(batch.x)).sum().backward()
        return sum(calls)

    assert (products(is_frozen=True), products(is_frozen=False)) == (40, 80)


def two_products(rows, first, second):
    return kernels.linear(kernels.linear(rows, first).sin(), second)


@pytest.mark.parametrize(("may_keep", "again"), [(True, 0), (False, 1)])
def test_backward_computes_only_the_products_that_it_needs_and_cannot_read(may_keep, again, monkeypatch):
    offloader = offloaders.FileOffloader(40_000, tempfile.gettempdir())
    width = chunk_products._LEAST_INPUTS
    inputs = [torch.randn(shape).div(8).requires_grad_() for shape in ((90, width), (width, width), (3, width))]
    x, *weights = inputs
    out = map_rows(offloader, two_products, [paged(x, offloader)], weights, 8 * width, may_keep_products=may_keep)
    loss = loaded(out).square().sum()
    multiply_dense, repeated = dense._multiply, []

    def counted(a, b, *others):
        if any(b.data_ptr() == weight.data_ptr() and not b.is_contiguous() for weight in weights):
            repeated.append(len(a))
        return multiply_dense(a, b, *others)

    with monkeypatch.context() as patch:
        patch.setattr(dense, "_multiply", counted)
        gradients = torch.autograd.grad(loss, inputs)
    assert sum(repeated) == again * len(x)
    assert_close(gradients, torch.autograd.grad(two_products(*inputs).square().sum(), inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("may_keep", [True, False])
def test_kept_products_can_be_differentiated_twice(may_keep, monkeypatch):
    monkeypatch.setattr(chunk_products, "_LEAST_INPUTS", 1)
    offloader = offloaders.FileOffloader(1024, tempfile.gettempdir())
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((19, 3), (4, 3), (2, 4))]

    def function(x, *weights):
        return loaded(map_rows(offloader, two_products, [paged(x, offloader)], weights, may_keep_products=may_keep))

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert offloader.moved["bytes"] > 0


def test_row_wise_maps_can_be_differentiated_twice():
    offloader = offloaders.FileOffloader(512, tempfile.gettempdir())
    x, weight = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((9, 3), (3,)))

    def function(x, weight):
        return loaded(map_rows(offloader, lambda x, w: (x * w).sin(), [paged(x, offloader)], [weight]))

    assert torch.autograd.gradgradcheck(function, (x, weight), fast_mode=True)
    assert offloader.moved["bytes"] > 0


def test_second_derivatives_pass_rows_that_need_no_gradient():
    offloader = offloaders.FileOffloader(512, tempfile.gettempdir())
    x, mask = torch.randn(9, 3, dtype=torch.float64, requires_grad=True), torch.rand(9, 3) < 0.5

    def function(x):
        curved = map_rows(offloader, lambda x, m: (x * m).sin(), [paged(x, offloader), paged(mask, offloader)])
        return loaded(map_rows(offloader, lambda x: 2 * x, [curved]))

    assert torch.autograd.gradgradcheck(function, (x,), fast_mode=True)


def resident_growth(conv, budget):
    """Of this process, mapped scratch pages included, over two whole-graph steps."""
    from benchmarks.measure import peak_memory, reset_peak_memory

    def run(num_nodes, budget):
        generator = torch.Generator().manual_seed(0)
        data = Data(x=torch.randn(num_nodes, graphs.FEATURES), y=torch.randint(graphs.CLASSES, (num_nodes,)))
        data.edge_index = torch.randint(num_nodes, (2, 5 * num_nodes), generator=generator)
        data.train_mask = torch.ones(num_nodes, dtype=torch.bool)
        layers = [nn.Linear(graphs.FEATURES, 256), (conv(256, 256), "x, e -> x"), nn.BatchNorm1d(256), nn.Softplus()]
        net = gnn.Sequential("x, e", [(layers[0], "x -> x"), *layers[1:], nn.Linear(256, graphs.CLASSES)])
        trainer, datamodule = (
            trainer_on((1, 1, 1), {"memory_budget": budget}, limit_val_batches=0),
            ScaleGNNDataModule(data),
        )
        before = reset_peak_memory()
        trainer.fit(Classifier(net), datamodule=datamodule)
        return (peak_memory() - before) * 1e6

    run(2000, 1 << 20)  # It compiles.
    return run(150_000, budget)


@pytest.mark.long
@pytest.mark.parametrize(
    ("conv", "index_lists"),
    [(gnn.GCNConv, 0), (gnn.GATConv, 0), (lambda *sizes: gnn.GraphConv(*sizes, aggr="max"), 80 * 750_000)],
)
def test_memory_stays_near_the_budget(conv, index_lists):
    """One activation alone is larger than the budget."""
    [growth] = ranks.run(1, resident_growth, conv, 140e6, seconds=900)
    assert growth < 1.25 * 140e6 + index_lists
