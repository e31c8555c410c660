"""Several ranks on the simulated device, under a back end that is as strict as NCCL."""

import time
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch_geometric.nn as gnn
from torch import nn

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.comm import Grid, GridShape, World, averaging, process_groups
from support import graphs, simulated_ranks
from support.jobs import SCRIPTS
from support.marks import needs_triton, sweep
from support.training import QUIET, Classifier, Embedded, Residual, assert_same

pytestmark = needs_triton
BACKEND = "cpu:gloo,sim:gloo"


class Skipping(Embedded):
    """The replicas leave out its last layer in different steps. In backward that comes before the table."""

    def __init__(self, norm=nn.Identity):
        super().__init__()
        self.norm, self.extra = norm(5), nn.Linear(5, 5)

    def forward(self, batch):
        out = self.norm(super().forward(batch))
        replica = self.trainer.strategy.distributed_sampler_kwargs["rank"]
        return out if self.training and self.global_step == 1 + replica else self.extra(out)


class WithOddDtypes(Classifier):
    def forward(self, batch):
        out = super().forward(batch)
        codes = batch.y.to(torch.int16)[:, None].expand(-1, 3).contiguous()
        return out + codes[batch.edge_index[0]].float().mean()


SAMPLED = {"batch_size": 20}
CASES = {
    "gcn": (Classifier, graphs.directed, SAMPLED, {}),
    "gat": (lambda: Classifier(Residual(gnn.GATConv)), graphs.directed, SAMPLED, {}),
    "compacted sage": (lambda: Classifier(Residual(gnn.SAGEConv)), lambda: graphs.directed(67, 60), SAMPLED, {}),
    "skipped layer and table": (Skipping, graphs.directed, SAMPLED, {}),
    "synced norm": (lambda: Skipping(nn.BatchNorm1d), graphs.directed, SAMPLED, {"sync_batchnorm": True}),
    "empty shards": (Classifier, graphs.directed, {"batch_size": 3}, {}),
    "int16": (WithOddDtypes, graphs.directed, SAMPLED, {}),
}
QUICK = {
    (1, 1, 1): ["gcn", "skipped layer and table"],
    (2, 1, 1): ["gat", "compacted sage", "skipped layer and table", "synced norm", "empty shards", "int16"],
    (1, 2, 1): [],
    (1, 1, 2): [],
    (2, 2, 1): [],
}


def fit(name, grid, is_simulated, **strategy):
    from support import simulated_device, strict_backend

    build, graph, loading, options = CASES[name]
    torch.manual_seed(0)
    module, strict_backend.OPTIONS.patience = build(), strategy.pop("patience", 120)
    options = options | {"accelerator": simulated_device.SimulatedAccelerator() if is_simulated else "cpu"}
    if not is_simulated and options.pop("sync_batchnorm", False):
        module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
    strategy = ScaleGNNStrategy(grid, strict=True, **strategy)
    trainer = L.Trainer(**QUIET | options, strategy=strategy, devices=dist.get_world_size(), max_steps=4)
    with mock.patch.object(averaging, "MIN_BUCKET", 1):
        trainer.fit(module, datamodule=ScaleGNNDataModule(graph(), **loading))
    return {"losses": module.losses, "weights": module.state_dict()}


@sweep(CASES, QUICK)
def test_four_ranks_train_as_on_the_cpu(grid, name):
    """The other ranks are replicas."""
    expected = simulated_ranks.run(4, fit, name, grid, False)
    for got, wanted in zip(simulated_ranks.run(4, fit, name, grid, True, triton=False), expected, strict=True):
        assert_same([got], wanted)


def test_the_back_end_catches_buckets_that_leave_in_another_order():
    def without_the_rule():
        from lightning_scalegnn.comm.ledger import Ledger

        with mock.patch.object(Ledger, "links_replicas", property(lambda _: False, lambda *_: None)):
            fit("skipped layer and table", (1, 1, 1), True, patience=3)

    with pytest.raises(AssertionError, match="Stuck: The device's"):
        simulated_ranks.run(2, without_the_rule, triton=False)


def test_a_result_is_poison_until_it_is_waited_for():
    def run():
        from support.simulated_device import DEVICE, host_view

        work = dist.all_reduce(tensor := torch.ones(2, device=DEVICE), async_op=True)
        return host_view(tensor).isnan().all().item(), work.wait() and tensor.tolist()

    assert simulated_ranks.run(2, run) == [(True, [2, 2])] * 2


def test_uneven_shares_travel_in_native_collectives():
    def run():
        from support.simulated_device import COUNTS, DEVICE

        world, counts = World(DEVICE, backend=BACKEND), [2, 0, 3, 1]
        group = world.group("mixed", torch.tensor([[2, 0, 3, 1]]).numpy())
        COUNTS.clear()
        rows = torch.full((counts[group.rank], 2), group.rank, dtype=torch.int16, device=DEVICE)
        gathered = group.all_gather(rows, counts)
        summed = group.reduce_scatter(gathered.float(), counts)
        assert gathered[:, 1].tolist() == [0, 0, 2, 2, 2, 3] and torch.equal(summed, 4.0 * rows)
        return COUNTS["all-gather"], COUNTS["reduce-scatter"], COUNTS["exchange"]

    assert simulated_ranks.run(4, run) == [(1, 1, 0)] * 4


def test_each_set_of_ranks_has_one_communicator():
    def run():
        from support.simulated_device import DEVICE

        world = World(DEVICE, backend=BACKEND)
        grids = [Grid(world, shape) for shape in (GridShape(4), GridShape(2, 2), GridShape(1, 1, 2, data=2))]
        groups = [world.everyone, world.gradients]
        groups += [group for grid in grids for group in (grid.x, grid.y, grid.z, grid.data, grid.replica)]
        assert (
            process_groups.backend_of(world.aside().handle, "sim") == "gloo" == dist.get_backend(world.aside().handle)
        )
        return len({group.handle for group in groups if group.size > 1})

    assert simulated_ranks.run(4, run) == [3] * 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["raise"], "the planted fault"),
        (["memory", "--rank=0"], "the planted fault"),
        (["kill"], "Rank 1 was killed"),
        (["kill", "--rank=0"], "Rank 0 has ended"),
        (["raise", "--never-finishes"], "the planted fault"),
    ],
)
def test_a_fault_ends_every_process_within_a_minute_and_is_printed_first(job, arguments, cause):
    job.start_as_slurm(*arguments, script=SCRIPTS / "on_device.py", is_warm=False)
    assert job.exit_code(0) != 0 and job.exit_code(1) != 0
    assert time.time() - float((job.folder / "fault").read_text()) < 60
    output = job.output()
    assert cause in output and "Traceback" not in output.partition("ScaleGNN aborts")[0], output


@pytest.mark.long
def test_the_back_end_catches_a_teardown_without_an_abort(job):
    job.start_as_slurm("raise", "--no-abort", script=SCRIPTS / "on_device.py", is_warm=False)
    assert job.exit_code(1) != 0 and "Stuck: The device's all-reduce" in (job.folder / "1.log").read_text()
