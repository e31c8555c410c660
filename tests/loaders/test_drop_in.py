"""`NeighborLoader` and `LinkNeighborLoader` in a plain loop."""

import copy
import pickle
import shutil
import threading

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import ZipLoader
from torch_geometric.sampler import NegativeSampling, NumNeighbors
from torch_geometric.sampler.base import SubgraphType
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import is_undirected

from lightning_scalegnn import LinkNeighborLoader, NeighborLoader, ScaleGNNDataModule
from lightning_scalegnn.io.memory import source_of_data, source_of_hetero_data
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.utils.prefetch import worker_named
from support import graphs
from support.forms import assert_form
from support.graphs import BUYS
from support.neighbourhoods import timed, timed_shop


def nodes(data=None, **options):
    return NeighborLoader(
        graphs.directed() if data is None else data, **{"num_neighbors": [2, 2], "batch_size": 16} | options
    )


def ids(batches):
    return [batch.n_id.tolist() for batch in batches]


def seeds(batches):
    return [batch.n_id[: batch.batch_size].tolist() for batch in batches]


@pytest.mark.parametrize("graph", [timed, timed_shop])
@pytest.mark.parametrize(
    "options", [{}, {"disjoint": True}, {"time_attr": "born", "temporal_strategy": "last"}], ids=str
)
def test_batches_have_pygs_form_in_the_seeds_order(graph, options):
    data, options = graph(), options | {"num_neighbors": [3, 2]}
    is_typed = isinstance(data, HeteroData)
    mask = (data["user"] if is_typed else data).train_mask
    batches = list(nodes(data, input_nodes=("user", mask) if is_typed else mask, **options))
    for batch in batches:
        assert type(batch) is type(data)
        assert_form(data, batch, options)
    input_ids = [(batch["user"] if is_typed else batch).input_id for batch in batches]
    assert_close(input_ids, list(mask.nonzero()[:, 0].split(16)))


def test_it_is_a_dataloader_that_can_be_called():
    data = graphs.directed()
    loader = nodes(data, input_nodes=range(10, 50), drop_last=True, num_workers=40, persistent_workers=True)
    assert (repr(loader), len(loader), loader.dataset, loader.batch_size) == ("NeighborLoader()", 2, range(40), 16)
    with loader.enable_cpu_affinity():
        assert seeds(loader) == [list(range(10, 26)), list(range(26, 42))]
    assert seeds([loader([3, 0]), loader.collate_fn(torch.tensor([39]))]) == [[13, 10], [49]]
    assert list(nodes(data, input_nodes=[], shuffle=True)) == []
    assert list(nodes(timed(), input_nodes=[], input_time=[], time_attr="born")) == []
    assert next(iter(nodes(data, input_id=torch.arange(67) + 100))).input_id.tolist() == list(range(100, 116))


def test_passes_follow_torchs_seed_as_a_dataloaders_do():
    loader = nodes(shuffle=True)

    def after_seeding(seed):
        torch.manual_seed(seed)
        return ids(loader), ids(loader)

    torch.manual_seed(0)
    torch.rand(3)
    next(iter(loader))
    once = after_seeding(0)
    assert once[0] != once[1] and sorted(node for batch in seeds(loader) for node in batch) == list(range(67))
    assert after_seeding(0) == once != after_seeding(1)
    assert ids(nodes(shuffle=True)) != ids(nodes(shuffle=True))
    assert ids(nodes(shuffle=True, seed=3)) == ids(nodes(shuffle=True, seed=3))
    own = [ids(nodes(shuffle=True, generator=torch.Generator().manual_seed(seed))) for seed in (5, 5, 6)]
    assert own[0] == own[1] != own[2]


def test_set_epoch_chooses_the_next_pass():
    loader, other = nodes(shuffle=True, seed=0), nodes(shuffle=True, seed=0)
    epochs = [ids(loader) for _ in range(4)]
    iter(other)
    other.set_epoch(2)
    assert [ids(other), ids(other)] == epochs[2:]
    other.sampler.set_epoch(1)
    assert ids(other) == epochs[1]


ORDERS = {
    "shuffled": lambda: {"shuffle": True},
    "weighted": lambda: {"sampler": WeightedRandomSampler(torch.arange(67.0), 60)},
    "a share": lambda: {"sampler": DistributedSampler(range(67), 2, 1), "batch_size": 8},
    "listed": lambda: {"batch_sampler": [[1, 2], [3], [3, 3, 0], [9]], "batch_size": 1},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("steps", [2, None], ids=["in mid-epoch", "at an epoch's end"])
def test_a_loop_without_a_seed_resumes_with_the_batches_of_an_unbroken_one(order, steps):
    loader, resumed = nodes(**ORDERS[order]()), nodes(**ORDERS[order]())
    list(loader)
    batches = iter(loader)
    for _ in range(steps or len(loader)):
        next(batches)
    resumed.load_state_dict(loader.state_dict())
    expected = [each for each in (ids(batches), ids(loader), ids(loader)) if each]
    assert [ids(resumed) for _ in expected] == expected


def test_a_state_that_would_repeat_seeds_is_refused():
    def with_own_generator(seed):
        return nodes(sampler=RandomSampler(range(67), generator=torch.Generator().manual_seed(seed)))

    for saving, loading, named in [
        (nodes(shuffle=True), nodes(shuffle=True, batch_size=8), "batch_size"),
        (nodes(shuffle=True), nodes(), "shuffle"),
        (with_own_generator(0), with_own_generator(1), "another order"),
    ]:
        next(iter(saving))
        loading.load_state_dict(saving.state_dict())
        with pytest.raises(ValueError, match=named):
            next(iter(loading))


def test_a_sampler_decides_the_seeds():
    sampler = DistributedSampler(range(67), 2, 1)
    loader = nodes(sampler=sampler, batch_size=40)
    for epoch in (0, 3, 3):
        sampler.set_epoch(epoch)
        assert seeds(loader) == [list(sampler)]
    assert seeds(nodes(**ORDERS["listed"]())) == [[1, 2], [3], [3, 3, 0], [9]]


def test_a_batch_has_what_the_data_has_when_it_is_due():
    loader = nodes(copy.copy(graphs.directed()))
    adjacency = loader.source.graph.adjacency
    del loader.data.x, loader.data.y
    loader.data.num_nodes = 67
    loader.data.n_id = torch.arange(67) + 100
    loader.data.seen = torch.zeros(67)
    for step, batch in enumerate(loader):
        assert "x" not in batch and batch.n_id[0] == 100 + 16 * step and (batch.seen == step).all()
        if step % 2:
            loader.data.seen = loader.data.seen + 1
        else:
            loader.data.seen.numpy()[:] += 1
    assert step == 4 and loader.source.graph.adjacency is adjacency
    loader.data.edge_index[0] = 66
    assert next(iter(loader)).n_id.tolist() == [*range(100, 116), 166]


def test_loaders_of_one_graph_share_its_index_and_can_be_pickled():
    data = graphs.directed()
    loader = nodes(data, shuffle=True, seed=0)
    assert LinkNeighborLoader(data, [1]).source.graph is loader.source.graph
    clone = pickle.loads(pickle.dumps(loader))
    assert ids(clone) == ids(loader)
    clone.data.x.zero_()
    assert not next(iter(clone)).x.any()


def test_a_copy_has_the_seeds_that_its_loader_was_made_with():
    data = copy.copy(graphs.directed())
    del data.edge_weight, data.edge_attr
    mask = torch.arange(67) < 10
    loaders = nodes(data, input_nodes=mask, seed=0), LinkNeighborLoader(data, [2], batch_size=99, seed=0)
    mask.logical_not_()
    data.edge_index = data.edge_index[:, :50]
    for loader in loaders:
        assert ids(copy.deepcopy(loader)) == ids(loader)


@pytest.mark.parametrize(("sizes", "named"), [((30, 450), "had 67 nodes"), ((67, 99), "seeds")])
def test_a_copy_refuses_a_store_that_was_replaced_by_one_of_another_size(sizes, named, tmp_path):
    write_store(source_of_data(graphs.directed()), tmp_path / "store")
    saved = pickle.dumps(LinkNeighborLoader(tmp_path / "store", [2]))
    shutil.rmtree(tmp_path / "store")
    write_store(source_of_data(graphs.directed(*sizes)), tmp_path / "store")
    with pytest.raises(ValueError, match=named):
        pickle.loads(saved)


def test_a_batch_follows_a_tensor_that_changes_its_memory_or_shape():
    data = star(x=torch.zeros(100, 1), y=torch.zeros(100, 1))
    batches = iter(NeighborLoader(data, [-1], [0] * 4))
    data.x.data = torch.ones(100, 1)
    assert next(batches).x.all()
    data.y.squeeze_()
    assert next(batches).y.shape == (100,)
    data.x.requires_grad_()
    assert next(batches).x.requires_grad
    data.edge_index.data = data.edge_index[:, :3]
    assert next(batches).n_id.sort().values.tolist() == [0, 1, 2, 3]


def test_the_options_are_read_once():
    fan_outs = [2, 2]
    loader = nodes(copy.copy(graphs.directed()), num_neighbors=fan_outs, seed=0)
    fan_outs[0] = 0
    loader.disjoint = True
    loader.data.seen = torch.zeros(67)
    assert ids(loader) == ids(nodes(seed=0))


def star(**attributes):
    """Each of the nodes 1 to 99 leads to node 0."""
    return Data(num_nodes=100, edge_index=torch.stack([torch.arange(1, 100), torch.zeros(99).long()]), **attributes)


@pytest.mark.parametrize("name", ["time", "edge_time", "edge_weight"])
def test_the_batch_that_was_drawn_ahead_obeys_a_write_to_the_times_or_weights(name):
    values = torch.ones(100 if name == "time" else 99).long()
    options = {"weight_attr": name} if name == "edge_weight" else {"time_attr": name, "input_time": [1] * 5}
    batches = iter(NeighborLoader(star(**{name: values}), [99], [0] * 5, **options))
    assert [next(batches).num_edges for _ in range(2)] == [99, 99]
    worker_named("sampler").submit(int).result()  # The third batch has been drawn.
    values[-9:] = 0 if name == "edge_weight" else 2
    assert [batch.num_edges for batch in batches] == [90, 90, 90]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_the_next_pass_obeys_times_that_were_written_through_numpy(convert):
    times = np.ones(100, dtype=np.int64)
    loader = NeighborLoader(star(time=convert(times)), [-1], [0], time_attr="time")
    assert next(iter(loader)).num_edges == 99
    times[1] = 2
    assert next(iter(loader)).num_edges == 98


def test_seeds_that_lose_their_times_are_told_to_pass_some():
    loader = NeighborLoader(star(time=torch.ones(100).long(), edge_time=torch.ones(99).long()), [1], time_attr="time")
    del loader.data.time
    with pytest.raises(ValueError, match="`input_time`"):
        list(loader)
    loader.data.time = torch.arange(100) * 777
    loader.data.edge_time = torch.arange(99)
    with pytest.raises(ValueError, match=r"another unit.*`input_time`"):
        list(loader)


def test_reverses_that_are_added_later_are_left_out_too():
    pairs = torch.tensor([[0, 0, 1], [0, 1, 1]])
    data = HeteroData({"user": {"num_nodes": 2}, "item": {"num_nodes": 2}, BUYS: {"edge_index": pairs}})
    loader = LinkNeighborLoader(data, [-1], BUYS, exclude_seed_edges=True)
    data["item", "rev_buys", "user"].edge_index = pairs.flip(0)
    assert [batch["rev_buys"].e_id.tolist() for batch in loader] == [[1], [0], []]


@pytest.mark.parametrize("graph", [graphs.directed, graphs.shop])
def test_batches_share_the_graphs_python_objects(graph):
    data = copy.copy(graph())
    is_typed = isinstance(data, HeteroData)
    for store in data.stores:
        store.update({"names": {"ann": 0, "bob": [1]}, "lock": threading.Lock(), "split": {"train_idx": [0, 1]}})
    batch = next(iter(nodes(data, input_nodes="user" if is_typed else None)))
    for own, store in zip(batch.stores, data.stores, strict=True):
        assert own.names is store.names and own.lock is store.lock
        assert own.split == store.split and own.split is not store.split


def test_joined_graphs_give_batches_that_count_their_seeds():
    batch = next(iter(nodes(Batch.from_data_list([star(), star()]))))
    assert type(batch) is Data and batch.batch_size == 16


def test_a_batch_of_a_batch_tells_only_of_its_own_hops():
    outer = next(iter(nodes()))
    inner = next(iter(nodes(outer, num_neighbors=[1], batch_size=3, subgraph_type="induced")))
    assert inner.batch_size == 3 and "num_sampled_nodes" not in inner and "num_sampled_edges" not in inner


class Doubling(NeighborLoader):
    def filter_fn(self, out):
        batch = super().filter_fn(out)
        batch.x = 2 * batch.x
        return batch


@pytest.mark.parametrize("filter_per_worker", [False, True])
def test_filter_fn_and_transform_apply_once_alone_and_under_pygs_zip_loader(filter_per_worker):
    data = graphs.directed()
    loaders = [
        Doubling(data, [2], range(first, first + 4), transform=lambda batch: batch.update({"x": batch.x + 1}))
        for first in (0, 30)
    ]
    zipped = list(ZipLoader(loaders, filter_per_worker, batch_size=2))
    assert [seeds(batches) for batches in zipped] == [[[0, 1], [30, 31]], [[2, 3], [32, 33]]]
    for batch in (*zipped[0], loaders[0]([1]), *loaders[1]):
        assert_close(batch.x, 2 * (data.x[batch.n_id] + 1))


def test_attributes_keep_their_gradient_and_the_graph_its_class():
    class Scaled(Data):
        def doubled(self):
            return 2 * self.x

    data = Scaled(**graphs.directed().to_dict())
    data.x.requires_grad_()
    data.rank = np.arange(67)
    batch = next(iter(nodes(data)))
    batch.doubled().sum().backward()
    assert data.x.grad.any(1).nonzero()[:, 0].tolist() == sorted(batch.n_id.tolist())
    assert torch.equal(batch.rank, batch.n_id)


def test_a_sparse_adjacency_follows_the_batch():
    data = graphs.directed()
    data = ToSparseTensor(layout=torch.sparse_csr)(Data(x=data.x, edge_index=data.edge_index.unique(dim=1)))
    batch = next(iter(nodes(data, num_neighbors=[-1], subgraph_type=SubgraphType.induced)))
    assert_close(batch.adj_t.to_dense(), data.adj_t.to_dense()[batch.n_id][:, batch.n_id])
    with pytest.raises(ValueError, match="`replace=True`"):
        nodes(data, replace=True)


def test_fan_outs_may_be_spelled_as_in_pyg():
    data = graphs.shop()
    batch = next(iter(nodes(data, num_neighbors=NumNeighbors({"user__follows__user": [1]}, [0]), input_nodes="user")))
    assert [edge_type for edge_type in data.edge_types if batch[edge_type].num_edges] == [("user", "follows", "user")]


def test_pairs_need_no_edges_and_no_hops():
    pairs = torch.tensor([[0, 7, 7], [3, 3, 9]])
    [batch] = LinkNeighborLoader(Data(num_nodes=10), [], pairs, batch_size=3)
    assert batch.num_nodes == 4 and torch.equal(batch.n_id[batch.edge_label_index], pairs)
    [batch] = LinkNeighborLoader(HeteroData(a={"num_nodes": 10}), [], (("a", "a"), pairs), batch_size=3)
    assert torch.equal(batch["a"].n_id[batch["a", "to", "a"].edge_label_index], pairs)
    [batch] = LinkNeighborLoader(graphs.shop(), [2], (("user", "likes", "item"), pairs), batch_size=3)
    assert torch.equal(batch["item"].n_id[batch["likes"].edge_label_index[1]], pairs[1])


@pytest.mark.parametrize(
    "negatives",
    [
        {"neg_sampling": "binary"},
        {"neg_sampling": ("binary", 1)},
        {"neg_sampling": {"mode": "binary"}},
        {"neg_sampling": NegativeSampling("binary")},
        {"neg_sampling_ratio": 1.0},
    ],
    ids=str,
)
def test_labels_make_room_for_the_negatives(negatives):
    data = graphs.shop()
    labels = torch.arange(data[BUYS].num_edges) % 3
    batch = next(iter(LinkNeighborLoader(data, [2], ("user", "item"), labels, batch_size=4, **negatives)))
    assert_close(batch[BUYS].edge_label, torch.tensor([1, 2, 3, 1, 0, 0, 0, 0]))


def test_only_the_labels_that_were_passed_reach_a_batch():
    data = graphs.directed()
    data.edge_label = torch.ones(data.num_edges)
    assert "edge_label" not in next(iter(LinkNeighborLoader(data, [2])))


def test_a_store_gives_the_batches_of_its_graph(tmp_path):
    data = timed()
    write_store(source_of_data(data), tmp_path / "store")
    options = {"batch_size": 9, "shuffle": True, "seed": 0, "time_attr": "time"}
    pairs = data.val_edge_label_index, data.val_edge_label_stars, data.val_edge_label_time
    names = "val_edge_label_index", "val_edge_label_stars", "val_edge_label_time"
    for loader, given, named in [
        (NeighborLoader, [data.train_mask], ["train_mask"]),
        (LinkNeighborLoader, pairs, names),
        (LinkNeighborLoader, [None, None, data.edge_time], [None, None, "edge_time"]),
    ]:
        got = next(iter(loader(tmp_path / "store", [-1], *named, **options)))
        assert_close(got.to_dict(), next(iter(loader(data, [-1], *given, **options))).to_dict())
    assert torch.equal(got.edge_label_time, data.edge_time[got.input_id])


@pytest.mark.parametrize("name", ["shop.store", "shop.pt"])
def test_the_path_of_a_typed_graph_gives_its_batches(name, tmp_path):
    data = graphs.shop()
    if name.endswith(".pt"):
        torch.save(data, tmp_path / name)
    else:
        write_store(source_of_hetero_data(data), tmp_path / name)
    for loader, inputs in [(NeighborLoader, ("user", "train_mask")), (LinkNeighborLoader, BUYS)]:
        got, expected = (next(iter(loader(each, [-1, -1], inputs, batch_size=9))) for each in (tmp_path / name, data))
        assert type(got) is HeteroData
        assert_close(got.to_dict(), expected.to_dict())


class Collating(NeighborLoader):
    def collate_fn(self, index):
        return super().collate_fn(index[:1])


REFUSED = {
    "overrides `collate_fn`": lambda data: Collating(data, [1]),
    "gradient": lambda data: LinkNeighborLoader(data, [1], None, torch.ones(data.num_edges, requires_grad=True)),
    "neighbor_sampler": lambda data: nodes(data, neighbor_sampler=object()),
    "transform_sampler_output": lambda data: nodes(data, transform_sampler_output=print),
    "feature store": lambda data: nodes((data, data)),
    "`transform`": lambda data: list(nodes(data, transform=lambda batch: None)),
    "subgraph_type": lambda data: nodes(data, subgraph_type="both"),
    "`disjoint`": lambda data: nodes(data, directed=False, disjoint=True),
    "input_time": lambda data: nodes(data, input_time=data.born),
    "input_nodes": lambda data: nodes(data, input_nodes=[67]),
    "batch_size": lambda data: nodes(data, batch_size=None),
    "not node ids": lambda data: list(nodes(data, input_nodes=[5, 6], sampler=[5, 6])),
    "no length": lambda data: nodes(data, sampler=iter([0])),
    "edge_label_time": lambda data: LinkNeighborLoader(data, [1], time_attr="born"),
    "`edge_label`": lambda data: LinkNeighborLoader(data, [1], edge_label=torch.ones(3)),
    "triplet": lambda data: LinkNeighborLoader(data, [1], None, data.edge_weight, neg_sampling="triplet"),
    "neg_sampling": lambda data: LinkNeighborLoader(data, [1], neg_sampling=("triplet", 1.5)),
    "dst_weight": lambda data: LinkNeighborLoader(data, [1], neg_sampling=("binary", 1, None, torch.zeros(67))),
    "`replace`": lambda data: ScaleGNNDataModule(data, 9, replace=True),
    "drop_last": lambda data: ScaleGNNDataModule(data, 60, num_neighbors=[1], drop_last=True).train_dataloader(),
}


@pytest.mark.parametrize("named", REFUSED)
def test_what_cannot_be_served_is_refused_by_name(named):
    with pytest.raises((TypeError, ValueError, IndexError), match=named):
        REFUSED[named](timed())


def test_the_datamodule_passes_its_options_on():
    data = graphs.directed()
    options = {"replace": True, "subgraph_type": "bidirectional", "drop_last": True, "seed": 4}
    datamodule = ScaleGNNDataModule(data, 9, num_neighbors=[2, 2], transform=Data.to_dict, **options)
    loader = nodes(data, input_nodes=data.train_mask, batch_size=9, shuffle=True, transform=Data.to_dict, **options)
    assert_close(list(datamodule.train_dataloader()), list(loader))
    validation = list(datamodule.val_dataloader())  # The whole graph lacks the reverses.
    assert sum(batch["batch_size"] for batch in validation) == data.val_mask.sum()
    assert all(is_undirected(batch["edge_index"]) for batch in validation)
