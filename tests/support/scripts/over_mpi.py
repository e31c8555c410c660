"""Run by `mpiexec -n 4`: each collective, then training. Each rank leaves its outcomes in `folder`."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
folder = Path(sys.argv[1])
(folder / f"{os.getpid()}.pid").touch()

import torch
import torch.distributed as dist
import torchmetrics

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.comm.mpi import process_group
from support import graphs
from support.cases.mpi import CASES
from support.trainers import trainer_on
from support.training import (
    Classifier,
    outcome,
)


def check_collectives():
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8):
        everyones = (torch.arange(size * size * 13).view(size, size, 13) % 7).to(dtype)
        own = everyones[rank]
        dist.all_reduce(total := own.clone())
        dist.all_reduce(most := own.clone().t(), dist.ReduceOp.MAX)
        dist.broadcast(copied := own.clone(), 2)
        dist.all_gather(listed := [torch.empty_like(own) for _ in range(size)], own)
        dist.reduce_scatter(part := torch.empty_like(own[0]), list(own))
        dist.all_to_all_single(turned := torch.empty_like(own), own)
        got = total, most.t(), copied, torch.stack(listed), part, turned
        summed = everyones.sum(0, dtype=dtype)
        torch.testing.assert_close(
            got, (summed, everyones.amax(0), everyones[2], everyones, summed[rank], everyones[:, rank])
        )


def check_replicas():
    """Their gradients' mean, and a metric whose states differ in length."""
    module = Classifier()
    module.seen = torchmetrics.CatMetric()
    module.on_train_batch_end = lambda *_: module.seen.update(torch.ones(dist.get_rank() + 1))
    module.on_train_end = lambda: counts.append(module.seen.compute().numel())
    counts, trainer = [], trainer_on((1, 1, 1), {"process_group_backend": "mpi"}, max_steps=1)
    trainer.fit(module, ScaleGNNDataModule(graphs.directed(), 25))
    weights = trainer.strategy.all_gather(module.net.last.weight.detach())
    assert counts == [1 + 2 + 3 + 4] and len(weights) == 4 and (weights == weights[0]).all()


def check_progress():
    """While this thread makes no call to MPI."""
    values = torch.ones(1 << 20)
    work = dist.all_reduce(values, async_op=True)
    while not bool((values == dist.get_world_size()).all()):
        pass
    work.wait()


def check_a_long_message():
    if dist.get_rank() < 2:
        values = torch.zeros(2**31 + 5, dtype=torch.uint8)
        values[-3:] = 7 * (dist.get_rank() == 0)
        dist.send(values, 1) if dist.get_rank() == 0 else dist.recv(values, 0)
        assert values[-4:].tolist() == [0, 7, 7, 7]


outcomes = {}
for name, (build, loading, strategy) in CASES.items():
    outcomes[name] = outcome(build, graphs.directed(), loading, strategy | {"process_group_backend": "mpi"})
check_replicas()
check_progress()
if "--long" in sys.argv:
    check_a_long_message()
process_group.MESSAGE_BYTES = 64  # as for a count beyond 32 bits
check_collectives()
torch.save(outcomes, folder / f"{dist.get_rank()}.pt")
