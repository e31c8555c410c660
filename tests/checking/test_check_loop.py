"""`check` for a plain model and a step function."""

import lightning
import pytest
import torch
import torch.nn.functional as F

from lightning_scalegnn import NeighborLoader, check
from lightning_scalegnn.tensor import ShardedTensor
from support import graphs, loops

GRID = (2, 1, 1)


def on_seeds(model, batch):
    scores = loops.scores_of(model, batch)[: batch.batch_size]
    return F.cross_entropy(scores, batch.y[: batch.batch_size]), scores


def test_a_model_with_dropout_and_a_table_passes_and_stays_as_it_was():
    model = loops.built(dropout=0.5, table=True)[0]
    before = loops.weights_of(model)
    report = check(model, NeighborLoader(graphs.directed(), [3, 3], batch_size=40, shuffle=True), GRID, step=on_seeds)
    assert report.passed and not report.gathers and len(report.differences) == 2
    assert [set(found) for found in report.differences.values()] == [
        {"losses", "gradients", "weights", "predictions"}
    ] * 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_step_that_differs_fails_and_its_gathers_are_named():
    def step(model, batch):
        scores = loops.scores_of(model, batch).sort(0).values
        return F.cross_entropy(scores, batch.y) * (2 if isinstance(batch.x, ShardedTensor) else 1)

    report = check(loops.built()[0], loops.whole_graph(), GRID, step=step, steps=1)
    assert report.error is None and not report.passed
    assert [(gather.filename, gather.operation) for gather in report.gathers] == [(__file__, "sort")]


def test_a_step_that_returns_no_loss_is_named():
    report = check(loops.built()[0], loops.small_graphs(), (1, 1, 1), step=loops.scores_of)
    assert "`step` returned a tensor of shape [20, 5]" in report.error


def test_bad_arguments():
    model = loops.built()[0]
    with pytest.raises(TypeError, match="For a plain model, pass its loader and `step`"):
        check(model, loops.whole_graph())
    with pytest.raises(TypeError, match="`step` is 3"):
        check(model, loops.whole_graph(), step=3)
    with pytest.raises(TypeError, match="a list of batches or a graph, but it is a NoneType"):
        check(model, step=loops.loss_of)
    with pytest.raises(TypeError, match="Check them before"):
        check(lightning.Fabric(accelerator="cpu").setup(model), loops.whole_graph(), step=loops.loss_of)


@pytest.mark.long
def test_a_step_may_assign_to_its_graph():
    def step(model, batch):
        batch.x = batch.x / 2
        return loops.loss_of(model, batch)

    assert check(loops.built()[0], loops.whole_graph(), GRID, step=step, steps=2)
