"""`fabric.save` and `fabric.load`, on other grids and in the middle of an epoch."""

import pytest
import torch
from torch.testing import assert_close

from lightning_scalegnn import NeighborLoader
from support import DATA, graphs, loops, ranks
from support.loops import CLOSE, built, launched, step, weights_of, whole_graph

EPOCHS = 3
STORED_LOSSES = [1.72004, 1.97714, 2.26936, 1.70201, 1.90134]
LOADERS = {
    "neighbourhoods": lambda: loops.sampled(batch_size=12, num_neighbors=[3, 3]),
    "drop-in": lambda: NeighborLoader(graphs.directed(), [3, 3], batch_size=24, shuffle=True),
    "own": lambda: loops.small_graphs(6, batch_size=1, shuffle=True),
}


def run(source, path, saves_at=None, seed=0, **options):
    """It saves after the step `(epoch, number)`, or after `(epoch, None)`. Without `saves_at` it resumes.

    Returns the losses that follow the checkpoint, and the last weights.
    """
    with launched(**options) as fabric:
        model, optimizer = fabric.setup(*built(seed, dropout=0.5, table=True))
        state = {"model": model, "optimizer": optimizer, "epoch": 0}
        if source == "held":
            loader = [fabric.strategy.batch_to_device(whole_graph())]
        else:
            loader = state["loader"] = fabric.setup_dataloaders(LOADERS[source]())
        if saves_at is None:
            assert fabric.load(path, state) == {}
        losses = []
        while state["epoch"] < EPOCHS:
            epoch = state["epoch"]
            for number, batch in enumerate(loader):
                batch.x = batch.x + torch.randn(batch.x.size(1)) * (source != "held")  # from the global generator
                losses.append(step(fabric, model, optimizer, batch))
                if saves_at == (epoch, number):
                    fabric.save(path, state)
                    losses.clear()
            state["epoch"] += 1
            if saves_at == (epoch, None):
                fabric.save(path, state)
                losses.clear()
    return torch.tensor(losses), weights_of(model)


@pytest.mark.parametrize(
    "source, saves_at, first, then",
    [
        ("neighbourhoods", (1, 0), (2, {"sharded_checkpoints": True}), (1, {})),
        ("neighbourhoods", (1, 2), (1, {}), (2, {})),
        pytest.param(
            "neighbourhoods", (0, None), (2, {"data_parallel": 2}), (2, {"data_parallel": 2}), marks=pytest.mark.long
        ),
        ("drop-in", (1, 1), (2, {}), (1, {})),
        pytest.param("drop-in", (0, None), (1, {}), (2, {}), marks=pytest.mark.long),
        ("own", (1, 1), (1, {}), (2, {})),
        pytest.param("own", (1, 0), (2, {"data_parallel": 2}), (2, {"data_parallel": 2}), marks=pytest.mark.long),
        pytest.param("own", (0, None), (1, {}), (1, {}), marks=pytest.mark.long),
        ("held", (0, None), (2, {}), (1, {})),
    ],
)
def test_a_resumed_loop_goes_on_as_the_unbroken_one(source, saves_at, first, then, tmp_path):
    path = tmp_path / "loop.ckpt"
    expected = ranks.run(first[0], run, source, path, saves_at, **first[1])
    assert path.is_dir() == ("sharded_checkpoints" in first[1]) and len(expected[0][0]) > 1
    got = ranks.run(then[0], run, source, path, seed=9, **then[1])
    assert_close([got[0], got[-1]], [expected[0], expected[-1]], **CLOSE)


@pytest.mark.parametrize("source", ["drop-in", "own"])
@pytest.mark.parametrize("holds_loader", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_loader_that_is_set_up_in_each_epoch_shuffles_anew_and_resumes(source, holds_loader, tmp_path):
    def orders(resumes):
        with launched(data_parallel=2) as fabric:
            model, optimizer = fabric.setup(*built(seed=int(resumes)))
            loader = LOADERS[source]()
            state = {"model": model, "optimizer": optimizer} | ({"loader": loader} if holds_loader else {})
            if resumes:
                fabric.load(tmp_path / "loop.ckpt", state)
            seen = []
            for epoch in range(resumes + (not holds_loader and resumes), 3):
                for number, batch in enumerate(fabric.setup_dataloaders(loader)):
                    seen.append(batch.n_id.tolist())
                    if holds_loader and not resumes and (epoch, number) == (1, 0):
                        fabric.save(tmp_path / "loop.ckpt", state)
                if not holds_loader and not resumes and epoch == 1:
                    fabric.save(tmp_path / "loop.ckpt", state)
            return seen

    unbroken = list(zip(*ranks.run(2, orders, False), strict=True))
    resumed = list(zip(*ranks.run(2, orders, True), strict=True))
    steps = len(unbroken) // 3
    assert len({str(unbroken[start : start + steps]) for start in (0, steps, 2 * steps)}) == 3
    assert resumed == unbroken[steps + 1 if holds_loader else 2 * steps :]


def test_the_stored_checkpoint_of_version_1_resumes():
    """`run("neighbourhoods", path, (1, 0))` wrote it, and went on with these losses."""
    [(losses, _)] = ranks.run(1, run, "neighbourhoods", DATA / "loop_version_1.ckpt", seed=9)
    assert losses.tolist() == pytest.approx(STORED_LOSSES, rel=1e-4)


@pytest.mark.parametrize("source", LOADERS)
def test_another_number_of_replicas_is_refused_in_mid_epoch(source, tmp_path):
    ranks.run(1, run, source, tmp_path / "loop.ckpt", (0, 0))

    def resume():
        with pytest.raises(ValueError, match=r"from step 1 of an epoch.*Keep `data_parallel`"):
            run(source, tmp_path / "loop.ckpt", data_parallel=2)

    ranks.run(2, resume)


def test_plain_fabric_and_the_strategy_read_each_others_files(tmp_path):
    def exchange(strategy, reads, writes):
        with launched(strategy) as fabric:
            model, optimizer = fabric.setup(*built(table=True))
            graph = fabric.strategy.batch_to_device(whole_graph())
            if reads:
                assert fabric.load(tmp_path / reads, {"model": model, "optimizer": optimizer})["note"] == 3
            loss = step(fabric, model, optimizer, graph)
            fabric.save(tmp_path / writes, {"model": model, "optimizer": optimizer, "note": 3})
        return loss

    ranks.run(1, exchange, "auto", None, "first")
    for size, strategy, name in ((1, "auto", "plain"), (2, None, "ours")):
        ranks.run(size, exchange, strategy, "first", name)
    [after_plain], [after_ours] = (ranks.run(1, exchange, "auto", name, "last") for name in ("plain", "ours"))
    assert after_ours == pytest.approx(after_plain, rel=1e-4)


def test_weights_alone_leave_the_random_state_and_bad_files_are_named(tmp_path):
    def load():
        with launched() as fabric:
            net, optimizer = built(table=True)
            plain = weights_of(net)
            model, optimizer = fabric.setup(net, optimizer)
            step(fabric, model, optimizer, fabric.strategy.batch_to_device(whole_graph()))
            fabric.save(path := tmp_path / "a.ckpt", {"model": model, "optimizer": optimizer})
            torch.manual_seed(5)
            assert list(fabric.load(path, {"model": model})) == ["optimizer"] and torch.initial_seed() == 5
            with pytest.raises(KeyError, match="has no 'other'"):
                fabric.load(path, {"other": model})
            with pytest.raises(ValueError, match=r"`weight` is on the `meta` device.*`fabric.setup`"):
                fabric.load(path, {"model": torch.nn.Embedding(3, 3, device="meta")})
            with pytest.raises(ValueError, match="key 'scalegnn'"):
                fabric.save(path, {"scalegnn": 1})
            torch.save(torch.load(path) | {"scalegnn_loop": {"version": 2}}, tmp_path / "later.ckpt")
            with pytest.raises(ValueError, match=r"has format 2.*Upgrade"):
                fabric.load(tmp_path / "later.ckpt")
            torch.save(plain, tmp_path / "raw.pt")
            fabric.load_raw(tmp_path / "raw.pt", model)
        assert_close(weights_of(model), plain)

    ranks.run(1, load)


@pytest.mark.parametrize("source", LOADERS)
@pytest.mark.parametrize("saves_at", [0, pytest.param(1, marks=pytest.mark.long)])
def test_a_loop_that_evaluates_on_its_training_loader_in_mid_epoch_resumes(source, saves_at, tmp_path):
    def losses(resumes):
        with launched() as fabric:
            model, optimizer = fabric.setup(*built(int(resumes), dropout=0.5))
            loader = fabric.setup_dataloaders(LOADERS[source]())
            state = {"model": model, "optimizer": optimizer, "loader": loader}
            if resumes:
                fabric.load(tmp_path / "loop.ckpt", state)
            found = []
            for epoch in range(2):
                for number, batch in enumerate(loader):
                    found.append(step(fabric, model, optimizer, batch))
                    if not resumes and (epoch, number) == (0, 0):
                        with torch.no_grad():
                            list(loader)
                    if not resumes and (epoch, number) == (0, saves_at):
                        fabric.save(tmp_path / "loop.ckpt", state)
                        found.clear()
            return torch.tensor(found)

    assert_close(ranks.run(1, losses, False), ranks.run(1, losses, True), **CLOSE)
