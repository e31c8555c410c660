"""What changes between passes, loaders or runs is followed or refused."""

import gc
import pickle
import weakref

import lightning as L
import pytest
import torch

from lightning_scalegnn import ScaleGNNDataModule
from support import graphs
from support.trainers import trainer_on
from support.training import Classifier

HOPS = {"batch_size": 8, "num_neighbors": [2]}


def ids(loader):
    return [batch.n_id.tolist() for batch in loader]


def training_loader(**options):
    return ScaleGNNDataModule(graphs.directed(), **HOPS | options).train_dataloader()


def epoch(number, **options):
    loader = training_loader(**options)
    loader.set_epoch(number)
    return ids(loader)


def state_after(steps, number=3):
    loader = training_loader()
    loader.set_epoch(number)
    batches = iter(loader)
    for _ in range(steps or len(loader)):
        next(batches)
    return loader.state_dict()


@pytest.mark.parametrize("options", [{}, {"num_neighbors": None}])
def test_each_pass_is_a_new_epoch_from_its_first_batch(options):
    loader = training_loader(**options)
    iter(loader)
    assert [ids(loader), ids(loader)] == [epoch(0, **options), epoch(1, **options)]
    assert epoch(0, **options) != epoch(1, **options)
    next(iter(loader))
    assert ids(loader) == epoch(3, **options)
    loader.set_epoch(7)
    assert [ids(loader), ids(loader)] == [epoch(7, **options), epoch(8, **options)]


def test_evaluation_is_the_same_in_each_pass():
    datamodule = ScaleGNNDataModule(graphs.directed(), **HOPS, eval_num_neighbors=[2])
    for loader in (datamodule.val_dataloader(), datamodule.predict_dataloader()):
        assert ids(loader) == ids(loader)


@pytest.mark.parametrize(
    ("steps", "named", "number", "first"),
    [(2, None, 3, 2), (2, 0, 3, 2), (2, 3, 3, 2), (2, 4, 4, 0), (None, None, 4, 0), (None, 0, 4, 0)],
)
def test_a_loaded_position_comes_first_unless_a_later_epoch_is_named(steps, named, number, first):
    loader = training_loader()
    loader.load_state_dict(state_after(steps))
    if named is not None:
        loader.set_epoch(named)
    assert [ids(loader), ids(loader)] == [epoch(number)[first:], epoch(number + 1)]


@pytest.mark.parametrize(
    ("options", "replicas", "cause"),
    [({"seed": 1}, 1, "`seed` was 0"), ({"batch_size": 9}, 1, "size was 8.*`batch_size`"), ({}, 2, "`data_parallel`")],
)
def test_an_epoch_is_not_continued_with_another_cut(options, replicas, cause):
    loader = training_loader(**options)
    loader.source = loader.source.among(replicas)
    loader.load_state_dict(state_after(2))
    with pytest.raises(ValueError, match=cause):
        ids(loader)
    loader.load_state_dict(state_after(None))
    assert len(ids(loader)) == len(loader)


def test_a_trainer_resumes_with_another_seed_only_between_epochs(tmp_path):
    def fit(seed, path=None, **options):
        trainer, module = trainer_on((1, 1, 1), limit_val_batches=0, **options), Classifier()
        trainer.fit(module, ScaleGNNDataModule(graphs.directed(), 23, seed=seed), ckpt_path=path)
        return module.losses

    every_step = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(0, callbacks=every_step, enable_checkpointing=True, max_epochs=1)
    with pytest.raises(ValueError, match="step 2 of an epoch in which the DataModule's `seed` was 0"):
        fit(1, tmp_path / "step=2.ckpt")
    assert len(fit(1, tmp_path / "step=3.ckpt")) == 3


def whole(datamodule):
    return next(iter(datamodule.test_dataloader()))


@pytest.mark.parametrize("then", ["kept", "dropped", "pickled"])
def test_a_new_loader_sees_what_was_assigned_or_deleted(then):
    data = graphs.directed()
    datamodule = ScaleGNNDataModule(data)
    data.y, data.extra = torch.zeros_like(data.y), torch.arange(67.0)
    data.edge_index, data.edge_weight = data.edge_index[:, :9], data.edge_weight[:9]
    del data.edge_attr
    expected = data.to_dict()
    if then == "dropped":
        del data
    elif then == "pickled":
        datamodule = pickle.loads(pickle.dumps(datamodule))
    torch.testing.assert_close(whole(datamodule).to_dict(), expected | {"n_id": torch.arange(67)})


def test_that_holds_for_types_and_for_each_of_three_graphs():
    three = [graphs.shop() for _ in range(3)]
    datamodule = ScaleGNNDataModule(tuple(three))
    three[2]["item"].x = torch.zeros(23, 2)
    del three[2]["user", "follows", "user"]
    assert whole(datamodule)["item"].x.shape == (23, 2)
    assert whole(datamodule).edge_types == three[2].edge_types
    assert next(iter(datamodule.train_dataloader()))["item"].x.shape == (23, 4)


def test_an_earlier_loader_refuses_by_name():
    data = graphs.shop()
    datamodule = ScaleGNNDataModule(data)
    loader = datamodule.train_dataloader()
    data["user"].y = data["user"].y + 1
    datamodule.val_dataloader()
    with pytest.raises(RuntimeError, match="`y` of 'user' has changed"):
        next(iter(loader))


def test_a_trainer_that_reloads_sees_an_assignment_and_another_refuses():
    def fit(**options):
        data, seen = graphs.directed(), []
        callback = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda _, __, batch, ___: seen.append(int(batch.y.max())),
            on_train_epoch_end=lambda *_: data.update({"y": torch.zeros_like(data.y)}),
        )
        trainer_on((1, 1, 1), callbacks=callback, **options).fit(Classifier(), ScaleGNNDataModule(data))
        return seen

    assert fit(reload_dataloaders_every_n_epochs=1) == [4, 0]
    with pytest.raises(RuntimeError, match=r"`y` has changed.*reload_dataloaders_every_n_epochs"):
        fit()


def test_a_graph_that_was_dropped_is_not_kept_alive():
    data = graphs.directed()
    datamodule, features = ScaleGNNDataModule(data), weakref.ref(data.x)
    del data
    gc.collect()
    assert features() is None
    assert whole(datamodule).x.shape == (67, graphs.FEATURES)


@pytest.mark.parametrize("view", [lambda edges: edges, torch.Tensor.numpy])
def test_edges_that_were_written_to_are_indexed_again(view):
    data = graphs.directed()
    datamodule = ScaleGNNDataModule(data)
    earlier = datamodule.train_dataloader()
    view(data.edge_index)[0, :5] = 1
    assert torch.equal(next(iter(datamodule.train_dataloader())).edge_index, data.edge_index)
    with pytest.raises(RuntimeError, match="`edge_index` has changed"):
        next(iter(earlier))
