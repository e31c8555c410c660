"""Modules that were written for DDP, to which a replica is one device."""

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed import all_reduce
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import QUIET, Classifier, Steps, assert_same


def fit(module, grid, package=L, **options):
    trainer_on(grid, package=package, **options).fit(module, ScaleGNNDataModule(graphs.directed(), 25))
    return module


def seeded(build):
    torch.manual_seed(0)
    return build()


class Counts(Steps):
    def note(self, hook):
        trainer = self.trainer
        sizes = trainer.world_size, trainer.num_nodes * trainer.num_devices, len(self.all_gather(torch.ones(())))
        vars(self).setdefault("sizes", {})[hook] = (*sizes, trainer.strategy.world_size)

    def configure_optimizers(self):
        self.note("optimizers")
        return super().configure_optimizers()

    def on_validation_start(self):
        self.note("validation")


@pytest.mark.parametrize(("package", "grid", "replicas"), [(L, (2, 1, 1), 2), (pl, (2, 2, 1), 1)])
def test_the_trainers_sizes_count_what_all_gather_does(package, grid, replicas):
    def run(name):
        package = {"lightning": L, "pytorch_lightning": pl}[name]
        return fit(type("Counting", (Counts, package.LightningModule), {})(), grid, package, max_epochs=1).sizes

    expected = {"optimizers": (replicas, replicas, replicas, 4), "validation": (1, 1, 1, 4)}
    assert ranks.run(4, run, package.__name__) == [expected] * 4


def test_replicas_are_spread_over_nodes_and_other_strategies_keep_their_sizes():
    def sizes(strategy):
        trainer = L.Trainer(**QUIET, strategy=strategy, devices=2, num_nodes=3)
        return trainer.world_size, trainer.num_nodes, trainer.num_devices

    assert sizes("ddp") == sizes(ScaleGNNStrategy(data_parallel=6)) == (6, 3, 2)
    assert sizes(ScaleGNNStrategy(data_parallel=2)) == (2, 1, 2)
    assert sizes("scalegnn") == (1, 1, 1)


class ScalesItsLoss(Classifier):
    def training_step(self, batch, index):
        return super().training_step(batch, index) * self.trainer.world_size


def test_a_loss_times_the_world_size_is_that_of_one_device():
    def weights(grid):
        return fit(seeded(ScalesItsLoss), grid).state_dict()

    assert_same(ranks.run(2, weights, (2, 1, 1)), ranks.run(1, weights, None)[0])


class Calls(Classifier):
    def __init__(self, collective):
        super().__init__()
        self.collective = collective

    def training_step(self, batch, index):
        self.value = torch.ones(2)
        self.collective(self.value)
        return super().training_step(batch, index)


COUNTING = [
    lambda value: all_reduce(value),
    lambda value: dist.all_reduce(value, group=dist.group.WORLD, async_op=True).wait(),
    lambda value: dist.reduce(value, 0),
    lambda value: dist.all_gather([value.clone(), value.clone()], value),
    lambda value: dist.all_gather_object([None, None], 1),
]


def test_a_collective_that_would_count_a_replica_twice_is_refused():
    def run():
        for collective in COUNTING:
            line = f":{collective.__code__.co_firstlineno} "
            with pytest.raises(RuntimeError, match=f"{line}.*2 times.*world_size.*strategy.reduce"):
                fit(Calls(collective), (2, 1, 1))
        all_reduce(after := torch.ones(()))
        return after.item()

    assert ranks.run(2, run) == [2, 2]


def divided_after(value):
    size = dist.get_world_size()
    dist.all_reduce(value)
    value /= size


def divided_before(value):
    dist.all_reduce(value.div_(dist.get_world_size()))


def divides_another(value):
    other = value.clone()
    if dist.get_world_size() > 1:
        dist.all_reduce(value)
    other /= dist.get_world_size()


def test_a_sum_that_is_divided_by_the_number_of_processes_is_a_mean():
    def run():
        with pytest.raises(RuntimeError, match="2 times"):
            fit(Calls(divides_another), (2, 1, 1))
        means = (divided_after, divided_before)
        return [fit(Calls(mean), (2, 1, 1), max_steps=1, limit_val_batches=0).value.tolist() for mean in means]

    assert ranks.run(2, run) == [[[1, 1]] * 2] * 2


def ratio(value):
    correct, total = torch.tensor(3.0), torch.tensor(4)
    dist.all_reduce(correct)
    dist.all_reduce(total, op=dist.ReduceOp.SUM)
    value.fill_(100 * correct.item() / total.item() if total > 0 else 0)


def ratio_in_one_tensor(value):
    sums = torch.tensor([300.0, 4.0])
    dist.all_reduce(sums)
    value.fill_(sums[0] / sums[1])


def ratio_after_a_loop(value):
    correct, total = torch.tensor(300.0), torch.tensor(4)
    for count in (correct, total):
        dist.all_reduce(count)
    value.fill_(correct / total.float())


def also_uses_the_total(value):
    correct, total = torch.tensor(3.0), torch.tensor(4)
    dist.all_reduce(correct)
    dist.all_reduce(total)
    value.fill_(correct / total + total)


def divides_by_its_own_count(value):
    correct, total = torch.tensor(3.0), torch.tensor(4)
    dist.all_reduce(correct)
    value.fill_(correct / total)


def leaves_a_sum_behind(value):
    total = torch.tensor(4)
    dist.all_reduce(value)
    dist.all_reduce(total)
    return value / total


def test_sums_that_are_only_divided_by_each_other_work():
    def run():
        for wrong in (also_uses_the_total, divides_by_its_own_count, leaves_a_sum_behind):
            with pytest.raises(RuntimeError, match="2 times"):
                fit(Calls(wrong), (2, 1, 1))
        ratios = (ratio, ratio_in_one_tensor, ratio_after_a_loop)
        return [fit(Calls(each), (2, 1, 1), max_steps=1, limit_val_batches=0).value[0].item() for each in ratios]

    assert ranks.run(2, run) == [[75] * 3] * 2


class MeetsInBothBranches(Classifier):
    def training_step(self, batch, index):
        if self.global_rank == 0:
            self.trainer.strategy.barrier()
            self.told = self.trainer.strategy.broadcast("from 0")
        else:
            self.trainer.strategy.barrier()
            self.told = self.trainer.strategy.broadcast(None)
        return super().training_step(batch, index)


def test_a_step_may_reach_a_barrier_or_a_broadcast_from_different_lines():
    assert ranks.run(2, lambda: fit(MeetsInBothBranches(), (2, 1, 1), max_epochs=1).told) == ["from 0"] * 2


class MakesItsSampler(Classifier):
    def train_dataloader(self):
        files = [graphs.directed()] * 2
        sampler = DistributedSampler(files, num_replicas=self.trainer.world_size, rank=self.global_rank)
        return DataLoader(files, None, sampler=sampler)


def test_a_sampler_for_each_process_is_told_the_fix():
    def run():
        line = MakesItsSampler.train_dataloader.__code__.co_firstlineno + 2
        with pytest.raises(Exception, match=f"py:{line}, a DistributedSampler.*distributed_sampler_kwargs"):
            trainer_on((2, 1, 1), limit_val_batches=0).fit(MakesItsSampler())

    try:
        ranks.run(2, run)
    finally:
        ranks.stop(2)


def test_other_collectives_of_a_modules_own_work():
    def run():
        own = dist.new_group()
        cases = [
            ((1, 1, 1), all_reduce),
            ((2, 1, 1), lambda value: all_reduce(value, group=own)),
            ((2, 1, 1), lambda value: all_reduce(value.add_(dist.get_rank()), dist.ReduceOp.MAX)),
            ((2, 1, 1), lambda value: dist.broadcast(value.add_(dist.get_rank()), 1)),
        ]
        return [fit(Calls(call), grid, max_steps=1, limit_val_batches=0).value.tolist() for grid, call in cases]

    assert ranks.run(2, run) == [[[2, 2]] * 4] * 2


class TrainsOnAMetric(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.lin = torch.nn.Linear(graphs.FEATURES, graphs.FEATURES)
        self.error = torchmetrics.MeanSquaredError(dist_sync_on_step=True)

    def training_step(self, x, _):
        return self.error(self.lin(x), x.flip(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_metric_counts_replicas_after_a_run_but_processes_under_a_later_strategy():
    def counted():
        ones = torchmetrics.SumMetric()
        ones.update(1.0)
        return ones.compute().item()

    def run():
        counts = []
        count = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda *_: counts.append(counted()))
        for strategy in (ScaleGNNStrategy((2, 1, 1)), "ddp"):
            trainer = L.Trainer(**QUIET, strategy=strategy, devices=2, max_steps=1, callbacks=[count])
            trainer.fit(seeded(TrainsOnAMetric), DataLoader(graphs.directed().x, 8))
            counts += [] if strategy == "ddp" else [counted()]
        return counts

    assert ranks.run(2, run) == [[1, 1, 2]] * 2


def test_a_metric_that_is_synced_in_each_step_keeps_its_gradient():
    def run():
        weights = []
        for strategy in ("ddp", ScaleGNNStrategy(data_parallel=2)):
            module = seeded(TrainsOnAMetric)
            L.Trainer(**QUIET, strategy=strategy, devices=2, max_steps=2).fit(
                module, DataLoader(graphs.directed().x, 8)
            )
            weights.append(module.lin.weight.detach())
        return weights

    for under_ddp, ours in ranks.run(2, run):
        assert_close(ours, under_ddp)
        assert not torch.allclose(ours, seeded(TrainsOnAMetric).lin.weight)


class ByProcess(IterableDataset):
    def __iter__(self):
        for seed in range(dist.get_rank(), 4, dist.get_world_size()):
            yield graphs.directed(seed=seed)


class SplitsByRank(Classifier):
    def train_dataloader(self):
        return DataLoader(self.own_share([graphs.directed(seed=seed) for seed in range(4)]), batch_size=None)

    def own_share(self, files):
        return files[self.global_rank :: self.trainer.world_size]


class SplitsByReplica(SplitsByRank):
    def own_share(self, files):
        place = self.trainer.strategy.distributed_sampler_kwargs
        return files[place["rank"] :: place["num_replicas"]]


class SeedsByRank(Classifier):
    def train_dataloader(self):
        if self.global_rank == 0:
            print(f"rank {self.global_rank} of {self.trainer.world_size}")
        files, generator = [graphs.directed(seed=seed) for seed in range(4)], torch.Generator()
        generator.manual_seed(self.global_rank)
        return DataLoader(files, None, True, num_workers=0 // self.trainer.num_devices, generator=generator)


def test_data_that_is_split_by_process_is_refused_where_ranks_share_a_batch():
    def steps(module, grid, *loaders):
        trainer = trainer_on(grid, max_epochs=1, limit_val_batches=0, use_distributed_sampler=False)
        trainer.fit(module, *loaders)
        return trainer.global_step

    def run():
        for module, loaders, function in [
            (SplitsByRank(), [], SplitsByRank.own_share),
            (Classifier(), [DataLoader(ByProcess(), batch_size=None)], ByProcess.__iter__),
        ]:
            with pytest.raises(ValueError, match=f"py:{function.__code__.co_firstlineno} splits the data by rank"):
                steps(module, (2, 1, 1), *loaders)
        return steps(SplitsByRank(), (1, 1, 1)), steps(SplitsByReplica(), (2, 1, 1)), steps(SeedsByRank(), (2, 1, 1))

    assert ranks.run(2, run) == [(2, 4, 4)] * 2


def test_each_process_writes_a_profile_of_its_own(tmp_path):
    def run():
        fit(Classifier(), (2, 1, 1), profiler=L.pytorch.profilers.SimpleProfiler(tmp_path, "times"), max_steps=1)

    ranks.run(2, run)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit-times-0.txt", "fit-times-1.txt"]
