"""Both mixed precisions on the simulated device, which has CUDA's autocast lists, against plain PyG there."""

import math
import os

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs, mixed_precision, simulated_ranks
from support.marks import long, needs_triton
from support.mixed_precision import Mixed
from support.simulated_cases import kept_grid
from support.training import QUIET, Classifier, Embedded, Residual

pytestmark = needs_triton

ONE, TWO = (1, 1, 1), (1, 2, 1)
HALF = Mixed(torch.float16, is_hidden=True)
ROWS = 200


def star():
    """A sum of its rows is beyond float16, over all nodes as over the neighbours of node 0."""
    generator, spokes = torch.Generator().manual_seed(0), torch.arange(ROWS)
    x = 1000 + 100 * torch.rand(ROWS, 4, generator=generator)
    return Data(x=x, edge_index=torch.stack([spokes, spokes * 0]), edge_weight=torch.ones(ROWS), y=spokes % 4)


def compare(axes, graph, function, build=None, mixed=HALF):
    def run():
        mixed_precision.compare(mixed, kept_grid(axes, None), graphs.sample_of(graph()), function, build)

    simulated_ranks.run(math.prod(axes), run, triton=False)


@pytest.mark.parametrize("axes", [ONE, TWO])
def test_sums_and_norms_over_rows_are_float32_and_finite(axes):
    def reductions(_, batch):
        h = batch.x
        sums = h.sum(), h.sum(0), h.nansum(0), gnn.global_add_pool(h, None), h.mean(0)
        norms = h.norm(p=1), torch.linalg.vector_norm(h, 1, 0), (h / 100).softmax(0), h.logsumexp(0)
        losses = F.mse_loss(h, h.detach() * 0, reduction="sum").sqrt(), F.cross_entropy(h * 30, batch.y)
        return sums, norms, losses

    compare(axes, star, reductions)


def test_float32_weights_widen_a_sum_over_neighbours():
    compare(ONE, star, lambda conv, batch: conv(batch.x, batch.edge_index, batch.edge_weight), gnn.SimpleConv)


def test_a_linear_layer_keeps_its_place_where_the_other_would_overflow():
    def build():
        conv = gnn.GCNConv(4, 16)
        nn.init.constant_(conv.lin.weight, 0.01)
        return conv

    compare(ONE, star, lambda conv, batch: conv(batch.x * 10, batch.edge_index), build)


def test_a_rank_without_targets_keeps_the_order_of_backwards_collectives():
    def twice(conv, batch):
        x, edges = batch.x, batch.edge_index
        return conv((x, x), edges), conv((x, x[:1]), edges[:, edges[1] < 1])

    compare(TWO, graphs.directed, twice, lambda: gnn.GATConv((graphs.FEATURES,) * 2, 4, 2))


NETS = {
    "gcn": Residual,
    "sage with batch norm": lambda: Residual(gnn.SAGEConv, nn.BatchNorm1d),
    "transformer": lambda: Residual(gnn.TransformerConv),
}


def fit(name, precision, axes):
    from support.simulated_device import DEVICE, SimulatedAccelerator, mixed_precision

    torch.manual_seed(0)
    module = Classifier(NETS[name]())
    trainer = L.Trainer(
        **QUIET | {"accelerator": SimulatedAccelerator(), "max_steps": 4, "limit_val_batches": 0},
        strategy=SingleDeviceStrategy(DEVICE) if axes is None else ScaleGNNStrategy(axes, strict=True),
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        plugins=mixed_precision(precision),
    )
    with simulated_ranks.quick_permutations():
        trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed(24, 70), batch_size=16))
    return module.losses


@pytest.mark.parametrize(("precision", "dtype"), [("16-mixed", torch.float16), ("bf16-mixed", torch.bfloat16)])
@pytest.mark.parametrize("axes", [ONE, *long(TWO)])
@pytest.mark.parametrize("name", ["gcn", *long(*list(NETS)[1:])])
def test_training_with_the_triton_kernels_has_plain_lightnings_losses(name, axes, precision, dtype):
    [expected] = simulated_ranks.run(1, fit, name, precision, None)
    for losses in simulated_ranks.run(math.prod(axes), fit, name, precision, axes):
        assert losses == pytest.approx(expected, rel=mixed_precision.ROUNDINGS * torch.finfo(dtype).eps)


def fit_with_an_overflow(axes):
    """In the first step the gradient of one row of the table is infinite, and one rank has that row."""
    from support.simulated_device import DEVICE, SimulatedAccelerator, mixed_precision

    def read(module, batch):
        rows, is_first = module.table(batch.n_id), not module.losses
        rows.register_hook(lambda grad: grad.masked_fill((batch.n_id[:, None] == 3) & is_first, torch.inf))
        return rows

    torch.manual_seed(0)
    module, plugin = Embedded(read), mixed_precision("16-mixed")
    trainer = L.Trainer(
        **QUIET | {"accelerator": SimulatedAccelerator(), "max_epochs": 3, "limit_val_batches": 0},
        strategy=SingleDeviceStrategy(DEVICE) if axes is None else ScaleGNNStrategy(axes),
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        plugins=plugin,
    )
    trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed()))
    return module.losses, plugin.scaler.get_scale()


def test_all_ranks_skip_the_step_in_which_one_overflows():
    [(expected, scale)] = simulated_ranks.run(1, fit_with_an_overflow, None, triton=False)
    assert expected[0] == expected[1] > expected[2] and scale == 128
    for got in simulated_ranks.run(2, fit_with_an_overflow, TWO, triton=False):
        assert got == (pytest.approx(expected, rel=mixed_precision.ROUNDINGS * torch.finfo(torch.float16).eps), scale)
