"""`self.log` and torchmetrics count each node once."""

import pytest
import torch
import torchmetrics as tm
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs, ranks
from support.graphs import CLASSES
from support.trainers import trainer_on
from support.training import Classifier, assert_same

MULTICLASS = {"task": "multiclass", "num_classes": CLASSES}


class Measured(Classifier):
    """It never learns, so an epoch's metrics do not depend on how its samples are dealt to replicas."""

    def __init__(self, sync_dist):
        super().__init__()
        self.sync_dist, self.computed = sync_dist, {}
        self.kits = torch.nn.ModuleDict({f"{split}_kit": self.kit(split) for split in ("train", "val", "test")})

    @staticmethod
    def kit(split):
        scores = {"acc": tm.Accuracy(**MULTICLASS), "f1": tm.F1Score(**MULTICLASS), "auroc": tm.AUROC(**MULTICLASS)}
        by_hand = {"confusion": tm.ConfusionMatrix(**MULTICLASS), "labels": tm.CatMetric(), "count": tm.SumMetric()}
        return torch.nn.ModuleDict({"scores": tm.MetricCollection(scores, prefix=f"{split}_"), **by_hand})

    def score(self, batch, split):
        (out, y), kit = self.rows(batch, split), self.kits[f"{split}_kit"]
        if not len(y):
            return out.sum()
        kit.scores.update(out, y)
        kit.confusion(out, y)
        kit.labels.update(y)
        kit.count.update(torch.ones_like(y))
        loss, epoch = torch.nn.functional.cross_entropy(out, y), {"on_step": False, "on_epoch": True}
        self.log_dict(kit.scores, batch_size=len(y), **epoch)
        self.log(f"{split}_loss", loss, batch_size=len(y), sync_dist=self.sync_dist, **epoch)
        self.log(f"{split}_rows", float(len(y)), reduce_fx="sum", sync_dist=self.sync_dist, **epoch)
        self.log(f"{split}_top", out.max(), reduce_fx="max", sync_dist=self.sync_dist, **epoch)
        return loss

    def training_step(self, batch, _):
        return self.score(batch, "train")

    def compute(self, split):
        kit = self.kits[f"{split}_kit"]
        labels = kit.labels.compute().reshape(-1).sort().values
        self.computed[split] = kit.confusion.compute(), labels, kit.count.compute()

    def on_train_epoch_end(self):
        self.compute("train")
        self.compute("val")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def measure(grid, data, batch_size, sync_dist):
    torch.manual_seed(0)
    module, trainer = Measured(sync_dist), trainer_on(grid, {"strict": False}, max_epochs=1)
    datamodule = ScaleGNNDataModule(data, batch_size)
    trainer.fit(module, datamodule=datamodule)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    logged |= trainer.test(module, datamodule=datamodule, verbose=False)[0]
    module.compute("test")
    return logged, module.computed


@pytest.mark.parametrize("sync_dist", [False, True])
@pytest.mark.parametrize("grid", [(2, 2, 1), (1, 1, 2)], ids=["one replica", "two replicas"])
def test_each_node_counts_once(grid, sync_dist):
    [expected] = ranks.run(1, measure, None, graphs.directed(), 17, sync_dist)
    assert expected[0]["train_rows"] == graphs.directed().train_mask.sum()
    assert_same(ranks.run(4, measure, grid, graphs.directed(), 17, sync_dist), expected)


def test_ranks_without_rows_change_no_metric():
    [expected] = ranks.run(1, measure, None, graphs.tiny(), None, True)
    assert_same(ranks.run(4, measure, (2, 1, 2), graphs.tiny(), None, True), expected)


class Ranking(Classifier):
    def __init__(self):
        super().__init__()
        self.auroc = tm.AUROC(**MULTICLASS)

    def training_step(self, batch, _):
        out = self(batch)
        if self.global_rank == 0:  # a whole replica
            self.auroc.update(out, batch.y)
            self.expected = tm.functional.auroc(out, batch.y, **MULTICLASS)
        return out.sum()

    def on_train_epoch_end(self):
        self.got = self.auroc.compute()


def test_a_replica_that_never_updated_a_list_state_gets_the_result():
    def run():
        module = Ranking()
        trainer_on((1, 1, 1), {"strict": False}, max_epochs=1).fit(module, ScaleGNNDataModule(graphs.directed(), 34))
        return module.got, getattr(module, "expected", None)

    (first, expected), (second, _) = ranks.run(2, run)
    assert_close([first, second], [expected, expected])


def test_reduce_and_all_gather_span_the_replicas():
    class Asking(Classifier):
        def on_train_start(self):
            replica = torch.tensor(self.global_rank // 2 + 1)
            self.answers = self.trainer.strategy.reduce(replica).item(), self.all_gather(replica).tolist()

    def run():
        module = Asking()
        trainer_on((2, 1, 1), max_epochs=1).fit(module, ScaleGNNDataModule(graphs.directed()))
        return module.answers

    assert ranks.run(4, run) == [(1.5, [1, 2])] * 4
