"""Training from a store, and what a host holds of a graph."""

import multiprocessing
import pickle
from pathlib import Path

import pytest
import torch
import torch_geometric.nn as gnn
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.writer import write_store
from support import graphs, ranks
from support.trainers import trainer_on
from support.training import Classifier, Residual, assert_same, on_grid, on_plain_lightning


def store_of(data, folder, **options):
    return write_store(source_of_data(data), folder / "store", progress=False, **options).path


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return store_of(graphs.directed(), tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize(
    "loading",
    [
        {},
        {"batch_size": 20, "seeds_first": True},
        {"input_val_nodes": torch.arange(67 * 3).view(67, 3) % 4 == 0},
        {
            "batch_size": 20,
            "train_fraction": 0.3,
            "eval_batch_size": 25,
            "input_train_nodes": [3, 5, 8, 13, 21, 34, 55],
        },
    ],
)
def test_a_stores_batches_are_the_datas(store, loading):
    stored, plain = (ScaleGNNDataModule(source, **loading) for source in (store, graphs.directed()))
    for stage in ("train", "val", "predict"):
        for got, expected in zip(*(getattr(m, f"{stage}_dataloader")() for m in (stored, plain)), strict=True):
            assert_close(list(got.to_dict().values()), list(expected.to_dict().values()), rtol=0, atol=0)
            assert list(got.to_dict()) == list(expected.to_dict())


MODELS = {
    "weighted gcn": lambda: Classifier(inputs=("x", "edge_index", "edge_weight")),
    "gat with edge features": lambda: Classifier(
        Residual(lambda *sizes: gnn.GATConv(*sizes, edge_dim=graphs.EDGE_FEATURES)), ("x", "edge_index", "edge_attr")
    ),
}


@pytest.mark.parametrize(
    ("model", "loading"),
    [
        ("weighted gcn", {"batch_size": 40, "train_fraction": 0.4, "eval_batch_size": 30}),
        ("gat with edge features", {"seeds_first": True}),
    ],
)
def test_training_from_a_store_equals_plain_lightning_on_the_data(store, model, loading):
    expected = on_plain_lightning(MODELS[model], graphs.directed(), loading)
    assert_same(on_grid((2, 2, 2), MODELS[model], store, loading), expected)


def test_rescaling_from_a_store_equals_that_from_the_data(store):
    options = {"batch_size": 40, "rescale": True}
    expected = on_grid((1, 1, 1), MODELS["weighted gcn"], graphs.directed(), options)[0]
    assert_same(on_grid((1, 2, 1), MODELS["weighted gcn"], store, options), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_features_reach_the_module_as_float32(dtype, tmp_path):
    data = graphs.directed()
    path = store_of(data, tmp_path, dtype=dtype)
    assert torch.equal(next(iter(ScaleGNNDataModule(path).val_dataloader())).x, data.x.to(dtype).float())
    data.x = data.x.to(dtype).float()
    assert_same(on_grid((1, 1, 1), Classifier, path), on_plain_lightning(Classifier, data))


def wide_graph():
    generator = torch.Generator().manual_seed(0)
    return Data(
        x=torch.randn(65_536, 256, generator=generator),
        edge_index=torch.randint(65_536, (2, 300_000), generator=generator),
        y=torch.randint(graphs.CLASSES, (65_536,), generator=generator),
        train_mask=torch.rand(65_536, generator=generator) < 0.1,
    )


def mapping_of(tensor):
    """What Linux says of the memory that holds this tensor: its file, and the bytes of it that this process maps."""
    lines = iter(Path("/proc/self/smaps").read_text().splitlines())
    for line in lines:
        start, _, end = line.split()[0].partition("-")
        if end and int(start, 16) <= tensor.data_ptr() < int(end, 16):
            inode, resident = int(line.split()[4]), next(line for line in lines if line.startswith("Rss:"))
            return inode, 1024 * int(resident.split()[1])


def one_step(grid, datamodule):
    module = Classifier(gnn.GCN(256, 8, 2, graphs.CLASSES))
    trainer_on(grid, max_epochs=1, limit_val_batches=0).fit(module, datamodule=datamodule)
    return datamodule._graph, module.losses


def test_a_rank_touches_little_more_than_its_share_of_a_stores_features(tmp_path):
    def touched(path):
        graph, _ = one_step((2, 2, 2), ScaleGNNDataModule(path))
        return mapping_of(graph.tensor("x"))[1] / graph.tensor("x").nbytes

    assert all(1 / 8 <= share <= 1.5 / 8 for share in ranks.run(8, touched, store_of(wide_graph(), tmp_path)))


def test_a_pickled_datamodule_names_its_store_and_holds_none_of_it(tmp_path):
    pickled = pickle.dumps(ScaleGNNDataModule(store_of(wide_graph(), tmp_path)))
    assert len(pickled) < 10_000
    assert torch.equal(next(iter(pickle.loads(pickled).val_dataloader())).x, wide_graph().x)


def files_after_a_step(keep=False):
    torch.manual_seed(0)
    data = wide_graph()
    datamodule, first = ScaleGNNDataModule(data), data.x[0, 0].item()
    data = data if keep else None
    graph, losses = one_step((2, 1, 1), datamodule)
    assert graph.tensor("x")[0, 0] == first
    return [mapping_of(tensor)[0] for tensor in (graph.tensor("x"), graph.adjacency.indices)], losses


def test_ranks_that_each_built_the_graph_keep_one_copy_on_their_host():
    (files, losses), (others, _) = ranks.run(2, files_after_a_step)
    assert files == others and all(files)
    (kept, same_losses), (others, _) = ranks.run(2, files_after_a_step, keep=True)
    assert kept == others and not kept[0] and kept[1]  # The user's features are theirs; the index is not.
    assert losses == same_losses


def file_of_mapped_features(path):
    datamodule = ScaleGNNDataModule(Data(**torch.load(path, mmap=True)))
    before = mapping_of(datamodule._graph.tensor("x"))[0]
    return before, mapping_of(one_step((2, 1, 1), datamodule)[0].tensor("x"))[0]


def test_features_that_the_user_mapped_stay_in_their_file(tmp_path):
    torch.save(wide_graph().to_dict(), tmp_path / "graph.pt")
    assert all(before == after for before, after in ranks.run(2, file_of_mapped_features, tmp_path / "graph.pt"))


def report_files(datamodule, pipe):
    graph = datamodule._graph
    pipe.send([mapping_of(tensor)[0] for tensor in (graph.tensor("x"), graph.adjacency.indices)])


def test_spawned_ranks_map_the_launchers_copy():
    datamodule, (ours, theirs) = ScaleGNNDataModule(wide_graph()), multiprocessing.Pipe()
    context = multiprocessing.get_context("forkserver")
    for process in [context.Process(target=report_files, args=(datamodule, theirs)) for _ in range(2)]:
        process.start()
        process.join()
    first, second = ours.recv(), ours.recv()
    assert first == second and all(first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 9, "train_fraction": 0}, "`train_fraction` is 0, but must be a share"),
        ({"batch_size": 9, "train_fraction": 50}, "`train_fraction` is 50"),
        ({"batch_size": 9, "train_fraction": float("nan")}, "`train_fraction` is nan"),
        ({"train_fraction": 0.5}, "needs a `batch_size`"),
        ({"batch_size": 9, "train_fraction": 0.5, "rescale": True}, "`rescale=True` assumes"),
        ({"eval_batch_size": 1}, "`eval_batch_size` is 1"),
    ],
)
def test_sampling_options_that_cannot_work_are_refused(store, options, message):
    with pytest.raises(ValueError, match=message):
        ScaleGNNDataModule(store, **options)


def test_the_log_says_that_evaluation_on_samples_is_approximate(store, capsys, caplog):
    with caplog.at_level("INFO", "lightning.pytorch.utilities.rank_zero"):
        assert len(ScaleGNNDataModule(store, eval_batch_size=30).val_dataloader()) == 3
    assert "val metrics are approximate" in caplog.text + capsys.readouterr().err
