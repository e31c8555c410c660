"""Tables on the simulated device, to which moving a module gives it new parameters."""

import lightning as L
import pytest
import torch

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.embedding.weight import TableWeight
from support import graphs, simulated_ranks
from support.marks import needs_triton
from support.training import QUIET, Embedded, assert_same

pytestmark = needs_triton


class Clipping(Embedded):
    def configure_optimizers(self):
        return self.optimizer(self.parameters(), 0.05, eps=1e-3)

    def on_before_optimizer_step(self, optimizer):
        self.was_sharded = isinstance(self.table.weight, TableWeight)
        for parameter in optimizer.param_groups[0]["params"]:
            torch.nn.utils.clip_grad_norm_(parameter, 0.01)


class OwnAdagrad(torch.optim.Adagrad):
    pass


def fit(optimizer, is_simulated, budget):
    from support import simulated_device

    torch.manual_seed(0)
    module = Clipping(optimizer=optimizer)
    options = {}
    if is_simulated:
        strategy = ScaleGNNStrategy((2, 1, 1), memory_budget=budget)
        options = {"accelerator": simulated_device.SimulatedAccelerator(), "strategy": strategy, "devices": 2}
    L.Trainer(**QUIET | options, max_steps=3, limit_val_batches=0).fit(module, ScaleGNNDataModule(graphs.directed()))
    return module.was_sharded, module.state_dict()


@pytest.mark.parametrize("budget", [None, pytest.param(20_000, marks=pytest.mark.long)])
@pytest.mark.parametrize(("optimizer", "is_sharded"), [(torch.optim.Adagrad, True), (OwnAdagrad, False)])
def test_the_optimizer_decides_where_a_table_lies(optimizer, is_sharded, budget):
    _, expected = simulated_ranks.run(2, fit, optimizer, False, None)[0]
    for was_sharded, got in simulated_ranks.run(2, fit, optimizer, True, budget, triton=False):
        assert was_sharded == is_sharded
        assert_same([got], expected)
