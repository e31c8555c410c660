"""Nothing later than a seed reaches its batch, in whatever form the times come, and no pair sees its own edge."""

from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.cli import convert
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.writer import write_store
from support.graphs import BUYS
from support.neighbourhoods import NOW

DAYS = [10, 150, 250, 365]
IDES = int(datetime(2024, 3, 15, tzinfo=UTC).timestamp())


def first_batch(data, **options):
    return next(iter(ScaleGNNDataModule(data, **{"num_neighbors": [-1]} | options).train_dataloader()))


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    """Node 1 gets an edge on the first of each month."""
    folder = tmp_path_factory.mktemp("months")
    (folder / "e.csv").write_text("source,target,day\n" + "".join(f"n{m},hub,2024-{m:02}-01\n" for m in range(1, 12)))
    convert.main(f"{folder}/store --edges {folder}/e.csv --time-column day --quiet".split())
    return folder / "store"


@pytest.mark.parametrize(
    ("when", "edges"),
    [
        *((np.array(["2024-03-15"], f"M8[{unit}]"), 3) for unit in ("D", "s", "ms", "ns")),
        (np.array(["2024-03"], "M8[M]"), 3),
        (np.array(["2024-02-29T23:59:59.999999999"], "M8[ns]"), 2),
        ([date(2024, 3, 1)], 3),
        ([datetime(2024, 2, 29, 23, 59)], 2),
        ([datetime(2024, 3, 1, 0, 30, tzinfo=timezone(timedelta(hours=1)))], 2),
        (["2024-03-15"], 3),
        (["2024-03-01T00:30+01:00"], 2),
        (pa.array([IDES], pa.timestamp("s", "Asia/Tokyo")), 3),
        ([IDES * 10**6], 3),
        (np.array([0, IDES * 10**6])[:0:-1], 3),
        ([2**63 - 1], 11),
    ],
)
def test_a_seeds_time_may_be_a_date(months, when, edges):
    assert first_batch(months, time_attr="edge_time", input_train_nodes=[1], input_train_time=when).num_edges == edges


@pytest.mark.parametrize(
    ("when", "message"),
    [
        *(([IDES * scale], "another unit.*microseconds since 1970") for scale in (1, 10**3, 10**9)),
        ([20240315], "another unit"),
        (np.array(["NaT"], "M8[s]"), "no date at position 0"),
        (["15/03/2024"], "must hold ISO dates"),
        ([IDES * 1e6], "must be integers"),
    ],
)
def test_a_seeds_time_that_cannot_be_meant_is_refused(months, when, message):
    with pytest.raises((TypeError, ValueError), match=message):
        first_batch(months, time_attr="edge_time", input_train_nodes=[1], input_train_time=when)


def star(**attributes):
    """Nodes 1 to 4 point at node 0."""
    ends = torch.tensor([[1, 2, 3, 4], [0, 0, 0, 0]])
    return Data(edge_index=ends, num_nodes=5, **{name: torch.tensor(value) for name, value in attributes.items()})


@pytest.mark.parametrize("time_attr", ["time", "edge_time"])
def test_times_of_nodes_and_of_edges_are_both_obeyed(time_attr):
    data = star(time=[5, 1, 9, 1, 5], edge_time=[2, 2, 9, 5])
    assert sorted(first_batch(data, time_attr=time_attr, input_train_nodes=[0]).n_id.tolist()) == [0, 1, 4]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (star(edge_time=[NOW] * 4), {"input_train_nodes": [0], "input_train_time": [NOW * 1000]}),
        (star(edge_time=[2019, 2020, 2021, 2022]), {"input_train_nodes": [0], "input_train_time": [NOW]}),
        (star(edge_time=[NOW] * 4, time=[NOW * 1000] * 5), {}),
        (star(edge_time=[NOW] * 4, edge_label_index=[[1], [2]], edge_label_time=[NOW * 1000]), {}),
        (star(edge_time=DAYS), {"input_train_nodes": [0], "input_train_time": [24 * 200]}),
        (star(edge_time=[19_700 + day for day in DAYS]), {"input_train_nodes": [0], "input_train_time": [24 * 19_900]}),
        (star(edge_time=[24 * 19_700] * 4), {"input_train_nodes": [0], "input_train_time": [19_900]}),
        (star(edge_time=DAYS, edge_label_index=[[1], [2]], edge_label_time=[24 * 200]), {}),
        (star(edge_time=DAYS, time=[24 * 200, 1, 1, 1, 1]), {}),
    ],
)
def test_integers_in_two_units_are_refused(data, options):
    with pytest.raises(ValueError, match=r"(another|one) unit"):
        first_batch(data, time_attr="edge_time", **options)


@pytest.mark.parametrize(("when", "edges"), [(5, 0), (200, 2), (730, 4), (9999, 4), (2**31 - 1, 4)])
def test_a_seed_may_be_before_or_after_all_events(when, edges):
    options = {"time_attr": "edge_time", "input_train_nodes": [0], "input_train_time": [when]}
    assert first_batch(star(edge_time=DAYS), **options).num_edges == edges


def test_an_early_seed_sees_the_edges_of_time_0():
    options = {"time_attr": "edge_time", "input_train_nodes": [0], "input_train_time": [10]}
    assert first_batch(star(edge_time=[0, 0, 100, 100]), **options).num_edges == 2


def test_a_reverse_type_without_times_is_refused():
    data = HeteroData(user={"num_nodes": 5}, item={"num_nodes": 1})
    data[BUYS].edge_index, data[BUYS].time = star().edge_index, torch.arange(4)
    data["item", "bought_by", "user"].edge_index = star().edge_index.flip(0)
    with pytest.raises(ValueError, match=r"bought_by.*have no times"):
        first_batch(data, time_attr="time", edge_label_type="buys")


def test_a_store_whose_reverses_ignored_the_times_is_refused(tmp_path):
    data = Data(edge_index=torch.tensor([[0, 1, 0], [1, 0, 2]]), edge_when=torch.tensor([1, 6, 2]), num_nodes=4)
    write_store(source_of_data(data), tmp_path / "store", undirected=True, progress=False)
    with pytest.raises(ValueError, match="no reverse with their own `edge_when`"):
        first_batch(tmp_path / "store", time_attr="edge_when", input_train_nodes=[0], input_train_time=[3])


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 99),
    st.sampled_from([60, 4000]),  # the latter makes hubs
    st.sampled_from([-1, 1, 3]),
    st.sampled_from([{}, {"temporal_strategy": "last"}, {"weight_attr": "edge_weight"}]),
    st.sampled_from([None, "binary", "triplet"]),
)
def test_a_pair_sees_all_its_past_but_its_own_edge(seed, num_edges, fan_out, options, negatives):
    generator = torch.Generator().manual_seed(seed)
    ends = torch.randint(5, (2, num_edges), generator=generator)
    times = torch.randint(9, (num_edges,), generator=generator)
    data = Data(edge_index=ends, time=times, edge_weight=torch.ones(num_edges), num_nodes=5)
    options = options | {"num_neighbors": [fan_out], "edge_batch_size": 4, "neg_sampling": negatives, "seed": seed}
    batch = first_batch(data, time_attr="time", **options)
    for row in range(batch.num_sampled_nodes[0]):
        pair = batch.input_id[batch.batch[row]]
        is_between = (ends == ends[:, pair, None]).all(0) | (ends.flip(0) == ends[:, pair, None]).all(0)
        allowed = (ends[1] == batch.n_id[row]) & (times <= times[pair]) & ~(is_between & (times == times[pair]))
        drawn = batch.e_id[batch.edge_index[1] == row]
        assert allowed[drawn].all()
        assert len(drawn.unique()) == min(allowed.sum(), num_edges if fan_out < 0 else fan_out)
        if options.get("temporal_strategy") == "last":
            assert times[drawn].sum() == times[allowed].topk(len(drawn)).values.sum()


@pytest.mark.parametrize("stage", ["train", "val"])
def test_a_typed_pair_sees_an_earlier_purchase_but_not_its_own_nor_the_reverse(stage):
    data, ends = HeteroData(user={"num_nodes": 1}, item={"num_nodes": 2}), torch.tensor([[0] * 4, [0, 0, 1, 0]])
    for edge_type, index in ((BUYS, ends), (("item", "bought_by", "user"), ends.flip(0))):
        data[edge_type].edge_index, data[edge_type].time = index, torch.tensor([1, 2, 2, 3])
    data[BUYS].edge_label_index, data[BUYS].edge_label_time = ends[:, 1:2], torch.tensor([2])
    data[BUYS].val_edge_label_index, data[BUYS].val_edge_label_time = ends[:, 3:], torch.tensor([3])
    [batch] = getattr(ScaleGNNDataModule(data, num_neighbors=[-1], time_attr="time"), f"{stage}_dataloader")()
    seen = [sorted(store.e_id.tolist()) for store in batch.edge_stores]
    assert seen == ([[0], [0, 2]] if stage == "train" else [[0, 1], [0, 1, 2]])


def test_a_datetime_after_a_date_keeps_its_hour_and_zone(months):
    when = [date(2024, 1, 15), datetime(2024, 3, 1, 0, 30, tzinfo=timezone(timedelta(hours=1)))]
    assert first_batch(months, time_attr="time", input_train_nodes=[1, 1], input_train_time=when).num_edges == 1 + 2


def test_the_unit_is_checked_before_1970_too(tmp_path):
    (tmp_path / "e.csv").write_text("source,target,day\na,hub,1954-01-01\nb,hub,1954-06-01\n")
    convert.main(f"{tmp_path}/store --edges {tmp_path}/e.csv --time-column day --quiet".split())
    seconds = int(datetime(1954, 3, 15, tzinfo=UTC).timestamp())
    options = {"time_attr": "edge_time", "input_train_nodes": [1]}
    assert first_batch(tmp_path / "store", **options, input_train_time=[seconds * 10**6]).num_edges == 1
    with pytest.raises(ValueError, match="another unit"):
        first_batch(tmp_path / "store", **options, input_train_time=[seconds])
