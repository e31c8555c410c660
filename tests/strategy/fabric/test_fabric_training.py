"""A plain loop under the strategy has the numbers of plain Fabric, of Fabric's DDP, and of the Trainer's strategy."""

import gc
import sys
import weakref

import lightning
import lightning_fabric
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import SAGEConv
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.session import feed
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.utils.patching import replaced
from support import graphs, loops, ranks
from support.loops import CLOSE, built, launched, loss_of, scores_of, step, weights_of, whole_graph

LOADERS = {
    "samples": lambda: loops.sampled(batch_size=24),
    "neighbourhoods": lambda: loops.sampled(batch_size=12, num_neighbors=[3, 3]),
    "own": lambda: loops.small_graphs(batch_size=2),
}


def trained(source, clip, strategy=None, table=True, **options):
    with launched(strategy, **options) as fabric:
        model, optimizer = fabric.setup(*built(seed=loops.rank(), table=table))  # Rank 0's weights must reach all.
        if source == "held":
            loader = [fabric.strategy.batch_to_device(whole_graph())] * 2
        elif strategy and source != "own":
            loader = LOADERS[source]()  # Fabric's own strategies take only a `DataLoader`.
        else:
            loader = fabric.setup_dataloaders(LOADERS[source]())
        seen = []
        for _ in range(2):
            for batch in loader:
                assert isinstance(batch.x, ShardedTensor) == (strategy is None)
                optimizer.zero_grad()
                loss = loss_of(model, batch)
                fabric.backward(loss)
                norm = fabric.clip_gradients(model, optimizer, **clip)
                optimizer.step()
                seen += [loss.item(), 0.0 if norm is None else float(norm)]
        if table and source != "own":
            assert isinstance(model.table.weight, ShardedTensor) == (strategy is None)
        with torch.no_grad():
            scores = scores_of(model, fabric.strategy.batch_to_device(whole_graph())).tolist()
    assert "forward" not in vars(model.first)
    return torch.tensor(seen), weights_of(model), torch.tensor(scores)


@pytest.mark.parametrize(
    "source, clip, size, options",
    [
        ("neighbourhoods", {"max_norm": 0.5}, 1, {}),
        ("samples", {"max_norm": 0.5}, 2, {"grid": (1, 2, 1), "strict": True}),
        ("neighbourhoods", {"clip_val": 0.05}, 2, {"package": lightning_fabric}),
        ("held", {"max_norm": 0.1, "norm_type": float("inf")}, 2, {"grid": (2, 1, 1)}),
        ("held", {"max_norm": 0.5}, 2, {"data_parallel": 2}),
        ("own", {"max_norm": 0.5}, 2, {"grid": (1, 1, 2)}),
        ("held", {"max_norm": 0.5}, 2, {"precision": "64-true"}),
        pytest.param("held", {"max_norm": 0.5}, 2, {"memory_budget": 20_000}, marks=pytest.mark.long),
    ],
)
def test_losses_norms_weights_and_scores_are_plain_fabrics(source, clip, size, options):
    [expected] = ranks.run(1, trained, source, clip, "auto", precision=options.get("precision"))
    for got in ranks.run(size, trained, source, clip, **options):
        assert_close(got, expected, **CLOSE)


def test_mixed_precision_gives_plain_fabrics_numbers_and_dtypes():
    def run(strategy):
        with launched(strategy, precision="bf16-mixed") as fabric:
            model, optimizer = fabric.setup(*built())
            graph = fabric.strategy.batch_to_device(whole_graph())
            losses = [step(fabric, model, optimizer, graph) for _ in range(3)]
            unmarked = model.embed(graph.x, graph.edge_index).dtype
            return torch.tensor(losses), scores_of(model, graph).dtype, unmarked

    [(expected, *dtypes)] = ranks.run(1, run, "auto")
    for losses, *got in ranks.run(2, run, None):
        assert_close(losses, expected, rtol=0.03, atol=0)  # bf16 has eight bits.
        assert got == dtypes


def as_under_ddp(strategy, how, **options):
    """Two models, two optimizers, accumulation, running statistics, metrics and collectives."""
    with launched(strategy, **options) as fabric:
        model, optimizer = fabric.setup(*built(seed=loops.rank(), norm=True))
        head = fabric.setup_module(nn.Linear(graphs.CLASSES, graphs.CLASSES))
        second = fabric.setup_optimizers(torch.optim.SGD(head.parameters(), 0.05 * fabric.world_size))
        loader, held_out = fabric.setup_dataloaders(loops.small_graphs(shuffle=True), loops.small_graphs(5))
        seen = []
        for _ in range(2):
            model.train()
            for number, batch in enumerate(loader):
                waits = how != "synced" and number % 2 == 0
                with fabric.no_backward_sync(model, waits), fabric.no_backward_sync(head, waits):
                    loss = F.cross_entropy(head(scores_of(model, batch)), batch.y)
                    loss.backward() if how == "bare" and not strategy else fabric.backward(loss)
                if not waits:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    for each in (optimizer, second):
                        each.step()
                        each.zero_grad()
                seen.append(fabric.all_reduce(loss.detach().clone()))
            model.eval()
            accuracy, rows = MulticlassAccuracy(graphs.CLASSES), SumMetric()
            count = torch.tensor(0.0)
            with torch.no_grad():
                for batch in held_out:
                    scores = head(scores_of(model, batch))
                    accuracy.update(scores, batch.y)
                    rows.update(len(scores))
                    count += scores.sum()
            seen += [accuracy.compute(), rows.compute(), *fabric.all_gather(count)]
            fabric.all_reduce(count, reduce_op="sum")
            seen += [count, fabric.broadcast(torch.tensor(fabric.global_rank + 7.0))]
        return torch.stack(seen), [p.detach() for p in (*model.parameters(), *head.parameters())], fabric.world_size


@pytest.mark.parametrize(
    "how, size",
    [
        ("synced", 2),
        pytest.param("bare", 2, marks=pytest.mark.long),
        ("accumulated", 2),
        *(pytest.param(how, 4, marks=pytest.mark.long) for how in ("bare", "accumulated")),
    ],
)
def test_replicas_are_the_devices_of_fabrics_ddp(how, size):
    expected, _ = ranks.run(2, as_under_ddp, "ddp", how)
    for got in ranks.run(size, as_under_ddp, None, how, data_parallel=2):
        assert_close(got, expected, **CLOSE)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.optimizer = built(dropout=0.5, table=True)
        self.losses = []

    def training_step(self, batch, _):
        loss = loss_of(self.net, batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return self.optimizer


@pytest.mark.parametrize("loading, replicas", [({"batch_size": 12, "num_neighbors": [3, 3]}, 2), ({}, 1)])
def test_dropout_and_all_else_are_as_under_the_trainer(loading, replicas):
    def with_trainer():
        module = Module()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        strategy = ScaleGNNStrategy(data_parallel=replicas)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=3, **quiet)
        trainer.fit(module, datamodule=ScaleGNNDataModule(graphs.directed(), **loading))
        return torch.tensor(module.losses), weights_of(module.net)

    def with_fabric():
        with launched(data_parallel=replicas) as fabric:
            model, optimizer = fabric.setup(*built(dropout=0.5, table=True))
            graph = fabric.strategy.batch_to_device(whole_graph())
            loader = fabric.setup_dataloaders(loops.sampled(**loading)) if loading else [graph]
            losses = []
            for _ in range(3):
                model.train()
                losses += [step(fabric, model, optimizer, batch) for batch in loader]
                model.eval()  # Evaluation shifts no later mask.
                with torch.no_grad():
                    scores_of(model, fabric.strategy.batch_to_device(whole_graph())).sum()
        return torch.tensor(losses), weights_of(model)

    assert_close(ranks.run(2, with_fabric), ranks.run(2, with_trainer), **CLOSE)


def test_a_step_runs_no_more_python_than_under_the_trainer():
    loading = {"batch_size": 2, "num_neighbors": [3, 3]}

    def counted(train):
        """The calls of steps 10 to 14. `train` calls its argument once in each step."""
        calls, steps = 0, 0

        def count(frame, event, _):
            nonlocal calls
            calls += event == "call"

        def tick(*_):
            nonlocal steps
            steps += 1
            sys.setprofile(count if 10 <= steps < 15 else None)

        train(tick)
        assert steps >= 15
        return calls

    def with_trainer(tick):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        callbacks = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=tick)
        trainer = lightning.Trainer(accelerator="cpu", strategy="scalegnn", max_epochs=1, callbacks=callbacks, **quiet)
        trainer.fit(Module(), datamodule=ScaleGNNDataModule(graphs.directed(), **loading))

    def with_fabric(tick):
        with launched() as fabric:
            model, optimizer = fabric.setup(*built(dropout=0.5, table=True))
            for batch in fabric.setup_dataloaders(loops.sampled(**loading)):
                tick(step(fabric, model, optimizer, batch))

    def run():
        with replaced(feed, "_QUICK_SECONDS", float("inf")):  # So the sampler's calls count on both sides.
            counted(with_trainer)  # It compiles and caches what both use.
            return counted(with_fabric), counted(with_trainer)

    [(ours, trainers)] = ranks.run(1, run)
    assert 1000 < ours <= trainers


def test_no_two_steps_share_a_mask_and_every_grid_has_the_same():
    def run():
        with launched() as fabric:
            graph = fabric.strategy.batch_to_device(whole_graph())  # before there is a model
            model, optimizer = fabric.setup(*built())
            first, second = fabric.setup_dataloaders(loops.sampled(), loops.sampled())
            masks = []

            def train(batch):
                masks.append(str((F.dropout(torch.ones_like(batch.x)) > 0).tolist()))
                step(fabric, model, optimizer, batch)

            for batch in [graph, graph, *first, *first, next(iter(second)), graph, graph]:
                train(batch)
            for pair in zip(first, second, strict=True):
                for batch in pair:
                    train(batch)
        return masks

    [masks] = ranks.run(1, run)
    assert len(set(masks)) == len(masks)
    assert ranks.run(2, run) == [masks, masks]


def test_a_recomputed_part_keeps_its_masks_across_batches():
    def run(recomputes):
        with launched() as fabric:
            model, _ = fabric.setup(*built(dropout=0.5))
            loss = 0
            for batch in fabric.setup_dataloaders(loops.sampled(batch_size=24)):
                inputs = batch.x, batch.edge_index
                out = checkpoint(model.module, *inputs, use_reentrant=False) if recomputes else model(*inputs)
                loss = loss + F.cross_entropy(out, batch.y)
            fabric.backward(loss)
            return [parameter.grad for parameter in model.parameters()]

    assert_close(ranks.run(2, run, True), ranks.run(2, run, False), **CLOSE)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_slice_of_the_output_is_all_that_is_computed(precision):
    def run():
        with launched(precision=precision) as fabric:
            model, _ = fabric.setup(*built())
            for batch in fabric.setup_dataloaders(LOADERS["neighbourhoods"]()):
                out = scores_of(model, batch)
                fabric.backward(F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size]))
                assert out.waiting_node is not None and batch.batch_size < len(out)

    ranks.run(1, run)


def test_a_table_on_meta_lazy_layers_and_a_closure():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(loops.NODES, 6, device="meta")
            self.conv = SAGEConv(-1, graphs.CLASSES)

        def forward(self, x, edge_index, n_id):
            return self.conv(self.table(n_id), edge_index)

    def run(**options):
        with launched(**options) as fabric:
            torch.manual_seed(0)
            model = fabric.setup_module(Lazy())
            graph = fabric.strategy.batch_to_device(whole_graph())
            scores_of(model, graph)
            optimizer = fabric.setup_optimizers(torch.optim.Adagrad(model.parameters(), 0.1))

            def closure():
                optimizer.zero_grad()
                loss = loss_of(model, graph)
                fabric.backward(loss)
                losses.append(loss.item())

            losses = []
            for _ in range(4):
                optimizer.step(closure)
        return torch.tensor(losses)

    [expected] = ranks.run(1, run)
    assert expected[-1] < expected[0]
    for got in [*ranks.run(2, run), *ranks.run(2, run, data_parallel=2)]:
        assert_close(got, expected, **CLOSE)


def test_plain_tensors_and_buffers_are_split():
    class Mesh(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("edge_index", torch.randint(2100, (2, 5000)))
            self.conv = SAGEConv(3, 3)

        def forward(self, x):
            return self.conv(x, self.edge_index)

    def run(strategy, **options):
        with launched(strategy, **options) as fabric:
            torch.manual_seed(0)
            model = Mesh()
            model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
            for x in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(3, 2100, 3), batch_size=None)):
                assert isinstance(x, ShardedTensor) == (strategy is None)
                optimizer.zero_grad()
                fabric.backward(F.mse_loss(model(x), x))
                optimizer.step()
        return weights_of(model)

    assert_close(ranks.run(2, run, None, shard_tensors=True, strict=True), ranks.run(1, run, "auto") * 2, **CLOSE)


def test_a_scaler_skips_a_step_on_all_ranks_if_one_overflows():
    def run():
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        precision = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="scalegnn", plugins=precision)
        fabric.launch()
        model, optimizer = fabric.setup(*built(table=True))
        graph = fabric.strategy.batch_to_device(whole_graph())
        before = model.second.lin_l.weight.clone()
        fabric.backward(loss_of(model, graph))
        if fabric.global_rank == 1:
            model.table.weight.table.local.grad[0] = torch.inf
        optimizer.step()
        assert torch.equal(model.second.lin_l.weight, before) and scaler.get_scale() == 2
        step(fabric, model, optimizer, graph)
        assert not torch.equal(model.second.lin_l.weight, before)
        with pytest.raises(RuntimeError, match=rf"{loops.USERS_LINE}, .*`fabric.backward\(loss\)`"):
            loss_of(model, graph).backward()
        fabric.strategy.teardown()

    ranks.run(2, run)


@pytest.mark.long
def test_the_models_of_earlier_runs_are_let_go():
    def run():
        with launched() as fabric:
            loader = fabric.setup_dataloaders(loops.sampled(batch_size=40))
            tables, losses = [], []
            for _ in range(3):
                model, optimizer = fabric.setup(*built(table=True))
                tables.append(weakref.ref(model.table))
                losses.append(step(fabric, model, optimizer, fabric.strategy.batch_to_device(whole_graph())))
                for batch in loader:
                    step(fabric, model, optimizer, batch)
                del model, optimizer
            gc.collect()
            return losses, [table() is None for table in tables]

    for losses, are_gone in ranks.run(2, run):
        assert losses == pytest.approx([losses[0]] * 3) and are_gone == [True, True, False]
