"""Each attribute follows a sample, arrives whole, or is refused by name where a step would go wrong with it."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from lightning.pytorch.utilities.data import extract_batch_size
from torch.testing import assert_close
from torch_geometric.utils import index_to_mask

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.io.memory import source_of_data, source_of_hetero_data
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.session.batches import made_whole
from support import graphs
from support.graphs import BUYS, FEATURES
from support.shards import on_ranks, plain_batch, sharded_batch
from support.training import Classifier, assert_same, on_grid, on_plain_lightning

LOADINGS = [{"batch_size": 40}, {"seeds_first": True}, {"batch_size": 40, "seeds_first": True}]


class TensorFrame:
    """What PyG asks of PyTorch Frame's class."""

    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        return TensorFrame(self.values[rows])


def first_batch(data, grid=None, stage="train", **options):
    sample = getattr(ScaleGNNDataModule(data, **options), f"{stage}_dataloader")().source.sample(0, 0, 0)
    return plain_batch(sample) if grid is None else sharded_batch(sample, grid)


def stored(source, folder):
    write_store(source, folder / "store")
    return folder / "store"


def under_any_strategy(check):
    check(None)
    on_ranks((1, 3, 1), check)


def test_frames_and_faces_follow():
    def check(grid):
        data = graphs.directed()
        data.tf, data.edge_tf = TensorFrame(data.x), TensorFrame(data.edge_attr)
        data.face = torch.randint(67, (3, 90), generator=torch.Generator().manual_seed(0))
        data.face_area = data.x[data.face].sum((0, 2))
        for options in LOADINGS:
            batch = first_batch(data, grid, **options)
            assert_close(made_whole(batch.x[batch.face].sum((0, 2))), batch.face_area)
            batch = made_whole(batch)
            assert torch.equal(batch.tf.values, batch.x) and torch.equal(batch.edge_tf.values, batch.edge_attr)
            assert torch.equal(batch.n_id[batch.face], data.face[:, torch.isin(data.face, batch.n_id).all(0)])

    under_any_strategy(check)


def test_a_frame_tells_the_size_of_its_type():
    data = graphs.shop()
    x, data["item"].tf = data["item"].x, TensorFrame(data["item"].pop("x"))
    batch = first_batch(data, batch_size=40)
    assert len(batch["item"].n_id) < 23 and torch.equal(batch["item"].tf.values, x[batch["item"].n_id])


def with_times(count, prefix=""):
    data = graphs.directed()
    pairs = torch.randint(67, (2, count), generator=torch.Generator().manual_seed(1))
    return data.update({f"{prefix}edge_label_index": pairs, f"{prefix}edge_label_time": pairs[0] * 100 + pairs[1]})


@pytest.mark.parametrize("count", [150, 67, graphs.directed().num_edges])
@pytest.mark.parametrize("is_stored", [False, True])
def test_attributes_of_pairs_follow_them(count, is_stored, tmp_path):
    data = with_times(count, "train_")
    source = stored(source_of_data(data), tmp_path) if is_stored else data

    def check(grid):
        for options in [{}, *LOADINGS, {"edge_batch_size": 20, "batch_size": 5}]:
            batch = made_whole(first_batch(source, grid, **options))
            sources, targets = batch.n_id[batch.edge_label_index]
            assert len(sources) and torch.equal(batch.edge_label_time, sources * 100 + targets)
        batch = made_whole(first_batch(source, grid, batch_size=40, neg_sampling="binary", neg_amount=2))
        assert torch.equal(batch.edge_label_time // 100, batch.n_id[batch.edge_label_index[0]])
        assert torch.equal(batch.train_edge_label_time, batch.edge_label_time)

    under_any_strategy(check)


def laden():
    data = with_times(150)
    ids = torch.tensor([1, 4, 9, 11])
    data.update({"train_idx": ids, "anchors": ids.int(), "split_idx": {"train": ids}, "val_idx": ids.numpy()})
    data.update({"links": ids.view(2, 2), "test_edge_ids": ids, "pos_edge_index": ids.view(2, 2)})
    data.update({"pair_weight": torch.ones(150), "pos": torch.ones(66, 2), "face": ids[:3].repeat(7, 1).t()})
    return data.update({"area": torch.ones(7), "class_weight": torch.ones(5), "sizes": [3, 4], "title": "a graph"})


def convolved(batch, edges):
    with adapted(layer := gnn.GCNConv(FEATURES, 2)):
        return layer(batch.x, edges)


USES = [
    ("train_idx", lambda b: b.x[b.train_idx]),
    ("train_idx", lambda b: b.y[b.to("cpu").clone().train_idx.view(-1)[1:]]),
    ("train_idx", lambda b: index_to_mask(b.train_idx, b.num_nodes)),
    ("anchors", lambda b: b.x.index_select(0, b.anchors.long())),
    ("val_idx", lambda b: b.x[b.val_idx, :2]),
    (r"split_idx\['train'\]", lambda b: b.x[b.split_idx["train"]]),
    ("test_edge_ids", lambda b: b.edge_index[:, b.test_edge_ids]),
    ("links", lambda b: convolved(b, b.links)),
    ("pos_edge_index", lambda b: convolved(b, b.pos_edge_index)),
    ("pair_weight", lambda b: b.pair_weight.sum()),
    ("area", lambda b: b.area * 2),
    ("pos` has length 66", lambda b: torch.cat([b.x, b.pos], 1)),
]


@pytest.mark.filterwarnings("ignore:`pos` has length", "ignore:Trying to infer")
def test_what_cannot_follow_is_refused_by_name_when_used():
    def check(grid):
        data = laden()
        batch, whole_graph = first_batch(data, grid, batch_size=40), first_batch(data, grid)
        for name, use in (use for use in USES if grid or use[0] != "val_idx"):  # Only a sharded tensor sees a list.
            with pytest.raises(ValueError, match=f"`{name}"):
                use(batch)
        for _, use in USES[:-1]:
            assert_close(made_whole(use(whole_graph)).shape, use(data).shape)
        str(batch), extract_batch_size(batch), batch.to_dict(), batch.to("cpu", non_blocking=True).contiguous()
        pickle.loads(pickle.dumps(copy.deepcopy(made_whole(batch))))

        # The ids are still the graph's, for whatever else a step may do with them.
        table, n_id = torch.nn.Embedding(67, 2), made_whole(batch.n_id)
        assert torch.equal(table(batch.train_idx), table.weight[data.train_idx])
        assert torch.equal(made_whole(torch.isin(batch.n_id, batch.train_idx)), torch.isin(n_id, data.train_idx))
        assert torch.equal(made_whole(batch.x[:, batch.anchors[:3]]), data.x[n_id][:, [1, 4, 9]])
        assert isinstance(batch.val_idx, type(data.val_idx))
        assert (batch.class_weight.tolist(), batch.sizes, batch.title) == ([1] * 5, [3, 4], "a graph")

    under_any_strategy(check)


@pytest.mark.filterwarnings("ignore:`pos` has length")
def test_a_graph_that_only_carries_such_attributes_trains():
    loading = {"batch_size": 40}
    expected = on_plain_lightning(Classifier, graphs.directed(), loading, max_epochs=1)
    assert_same(on_grid((3, 1, 1), Classifier, laden(), loading, max_epochs=1), expected)


def test_what_may_stay_in_the_graphs_order_under_seeds_first_is_read_only_by_id():
    data = graphs.directed()
    data.hops, data.ids, data.root = [data.x, 2 * data.x], torch.tensor([1, 2]), torch.tensor(5)

    def check(grid):
        batch = first_batch(data, grid, seeds_first=True).to("cpu")
        str(batch), pickle.loads(pickle.dumps(copy.deepcopy(made_whole(batch))))
        assert_close(made_whole(batch.hops[1][batch.n_id]), made_whole(2 * batch.x))
        for use in (lambda rows: batch.x + rows, lambda rows: rows[batch.val_mask], lambda rows: rows[:3]):
            with pytest.raises(ValueError, match=r"`hops\[1\]` is read.*`batch.n_id`"):
                use(batch.hops[1])
        with pytest.raises(ValueError, match="`ids` indexes"):
            (2 * batch.x)[batch.ids]

    under_any_strategy(check)
    with pytest.raises(ValueError, match="`root` indexes"):
        first_batch(data, batch_size=40).x[first_batch(data, batch_size=40).root]


def test_index_lists_of_a_typed_or_stored_graph_are_refused_too(tmp_path):
    data = graphs.shop()
    data["user"].train_idx = data.chosen = torch.tensor([1, 2])
    for source in (data, stored(source_of_hetero_data(data), tmp_path)):
        batch = first_batch(source, batch_size=40)
        for name, ids in {"train_idx": batch["user"].train_idx, "chosen": batch.chosen}.items():
            with pytest.raises(ValueError, match=f"`{name}` indexes"):
                batch["user"].x[ids]


@pytest.mark.filterwarnings("error")
def test_leaked_pairs_are_found_under_any_name_of_the_reverse_type():
    torch.manual_seed(0)
    data, back = graphs.shop(), ("item", "bought_by", "user")
    data[back].edge_index = data[BUYS].edge_index.flip(0)
    data["item", "rev_buys", "user"].edge_index = torch.tensor([[0, 1], [2, 3]])
    ScaleGNNDataModule(T.RandomLinkSplit(0.2, 0.2, edge_types=BUYS, rev_edge_types=back)(data))
    with pytest.raises(ValueError, match=r"reversed, among the training graph's edges of type .*bought_by"):
        ScaleGNNDataModule(T.RandomLinkSplit(0.2, 0.2, edge_types=BUYS)(data))
