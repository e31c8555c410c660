"""Under `shard_tensors=True`, tensors that share memory see each other's writes as in plain Lightning, or raise."""

import os
from unittest import mock

import lightning as L
import pytest
import torch
from torch import nn

from lightning_scalegnn.batch import tensors
from support import ranks
from support.marks import long
from support.trainers import trainer_on
from support.training import assert_same

NODES = 41


class Aliased(L.LightningModule):
    """`write` is the source of a step's first line."""

    def __init__(self, write):
        super().__init__()
        self.write, self.linear, self.seen = write, nn.Linear(3, 3), []
        self.register_buffer("field", torch.rand(NODES, 3))
        self.register_buffer("same", self.field)
        self.register_buffer("column", self.field[:, 1])
        self.register_buffer("inner", self.field.data[1:-1])  # It counts its own writes.
        self.register_buffer("corner", self.field.data[:3])  # too short to be split
        self.register_buffer("gaps", torch.full((NODES,), torch.nan))
        self.attribute, self.array = self.field[5:], self.field.numpy()

    def training_step(self, batch):
        read = [self.field, self.same, self.column, self.inner, self.corner, self.attribute, *batch.values()]
        before = [tensor * 2 for tensor in read]
        exec(self.write, {"self": self, "batch": batch})
        self.seen.append([tensor.tolist() for tensor in (*before, *read)])
        return self.linear(batch["now"]).square().mean() + self.linear(self.field).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def outcome(write, grid, is_random=False):
    torch.manual_seed(0)
    module = Aliased(write)
    series = torch.rand(4, NODES, 3) + is_random * int(os.environ.get("RANK", 0))
    batches = [
        {"now": series[at : at + 2], "later": series[at + 1 : at + 3], "first": series[at, :2], "own": series[at] * 1}
        for at in range(2)
    ]
    if not is_random:
        batches[1]["static"] = module.field
    loader = torch.utils.data.DataLoader(batches[:1] if is_random else batches, None)
    with mock.patch.object(tensors, "MIN_LENGTH", 20):
        trainer_on(grid, {"shard_tensors": True}, max_epochs=1).fit(module, loader)
    return module.seen, {name: value.nan_to_num() for name, value in module.state_dict().items()}


SEEN = [
    "self.field.add_(1); self.column.mul_(2); self.inner[4:9] = 3; self.same.data.sub_(0.5)",
    "self.corner.add_(1); self.inner.mul_(0.5); self.attribute.add_(2)",
    "self.field.numpy()[7] = 5",
    "batch['now'].add_(1); batch['later'][0, 3:] *= 2; batch['first'].zero_()",
    "batch.get('static', self.column).mul_(0.5)",
    "batch['own'].copy_(self.linear(batch['now'][0]))",
]
REFUSED = {
    "self.array[7] = 5": "the buffer `field` was written to through a NumPy array",
    "self.attribute.data.add_(1); self.column.add_(1)": r"before <string>:1, the buffer `column` was written to",
    "batch['first'].numpy()[:] = 0": "the batch's tensor `now` was written to",
    "self.field.copy_(self.linear(batch['now'][0]))": r"<string>:1, .* the buffer `field` shares with `self.column`",
    "self.attribute[0] = self.linear.bias": "a value that needs a gradient",
    "batch['now'].add_(self.linear.bias)": r"<string>:1, .* shares with the batch's tensor `later`",
}


@pytest.mark.parametrize("write", SEEN)
@pytest.mark.parametrize("grid", [(2, 1, 1), *long((1, 1, 1))])
def test_a_write_is_seen_through_every_alias(write, grid):
    assert_same(ranks.run(grid[0], outcome, write, grid), ranks.run(1, outcome, write, None)[0])


def test_a_batch_that_the_first_rank_sends_keeps_its_aliases():
    assert_same(ranks.run(2, outcome, SEEN[3], (2, 1, 1), True), ranks.run(1, outcome, SEEN[3], None, True)[0])


@pytest.mark.parametrize("write", REFUSED)
@pytest.mark.parametrize("grid", [(1, 1, 1), *long((2, 1, 1))])
def test_a_write_that_would_go_unseen_is_refused(write, grid):
    def run():
        with pytest.raises(RuntimeError, match=REFUSED[write]):
            outcome(write, grid)

    ranks.run(grid[0], run)
    if grid[0] > 1:
        ranks.stop(grid[0])
