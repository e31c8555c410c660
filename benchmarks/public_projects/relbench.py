"""RelBench's own graph, encoders and GraphSAGE, on PyTorch Frame's rows of a generated shop.

RelBench has no LightningModule, so the one here joins its parts. It predicts whether a customer leaves.
"""

import copy
from functools import cache
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch
from relbench.base import Database, Table
from relbench.modeling.graph import make_pkey_fkey_graph
from relbench.modeling.nn import HeteroEncoder, HeteroGraphSAGE, HeteroTemporalEncoder
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch_frame import stype
from torch_geometric.data import HeteroData

PACKAGE = "lightning.pytorch"
SMALL = 600  # orders
FULL = 40_000
OPTIONS: dict[str, object] = {}
TRAINER: dict[str, object] = {}
SEEDS = "customers"
_CHANNELS = 64
_TAGS = ["new", "sale", "gift", "bulk", "rare"]
_START = pd.Timestamp("2020-01-01")
_DAYS = 700


class Churn(L.LightningModule):
    def __init__(self, graph: HeteroData, statistics: dict[str, Any]) -> None:
        super().__init__()
        columns = {table: frame.col_names_dict for table, frame in graph.tf_dict.items()}
        # Dropout would draw other numbers than plain Lightning's.
        resnet = {"channels": _CHANNELS, "num_layers": 2, "dropout_prob": 0.0}
        self.rows = HeteroEncoder(_CHANNELS, columns, statistics, torch_frame_model_kwargs=resnet)
        self.ages = HeteroTemporalEncoder(list(graph.time_dict), _CHANNELS)
        self.sage = HeteroGraphSAGE(graph.node_types, graph.edge_types, _CHANNELS)
        self.head = nn.Linear(_CHANNELS, 1)

    def forward(self, batch: HeteroData) -> Tensor:
        seed_time = batch[SEEDS].seed_time
        rows = self.rows(batch.tf_dict)
        for table, age in self.ages(seed_time, batch.time_dict, batch.batch_dict).items():
            rows[table] = rows[table] + age
        return self.head(self.sage(rows, batch.edge_index_dict)[SEEDS][: len(seed_time)]).squeeze(1)

    def training_step(self, batch: HeteroData, _: int) -> Tensor:
        scores = self(batch)
        return nn.functional.binary_cross_entropy_with_logits(scores, batch[SEEDS].y[: len(scores)])

    def validation_step(self, batch: HeteroData, index: int) -> None:
        self.log("val_loss", self.training_step(batch, index), batch_size=len(batch[SEEDS].seed_time))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.001, eps=1e-4)


def module(size: int) -> Churn:
    return Churn(*shop(size))


def loader(size: int, count: int, stage: str = "fit") -> DataLoader:
    graph, _ = shop(size)
    return DataLoader([_snapshot(graph, size - 7 * back) for back in range(count)], None, collate_fn=copy.copy)


@cache
def shop(num_orders: int) -> tuple[HeteroData, dict[str, Any]]:
    """The graph and its columns' statistics. It has each kind of column that RelBench encodes, and missing values."""
    rng = np.random.default_rng(0)
    num_customers = num_orders // 4
    num_products = num_orders // 10
    customers = {
        "id": np.arange(num_customers),
        "age": rng.uniform(18, 80, num_customers),
        "region": rng.choice(np.array(["north", "south", "east", None]), num_customers),
        "born": _START - pd.to_timedelta(rng.integers(7000, 20_000, num_customers), "D"),
    }
    products = {
        "id": np.arange(num_products),
        "price": rng.lognormal(size=num_products),
        "tags": [rng.choice(_TAGS, rng.integers(4), replace=False).tolist() for _ in range(num_products)],
        "text": list(rng.standard_normal((num_products, 12), np.float32)),
    }
    orders = {
        "id": np.arange(num_orders),
        "customer": rng.integers(num_customers, size=num_orders),
        "product": rng.integers(num_products, size=num_orders),
        "amount": rng.integers(1, 9, num_orders).astype(float),
        "time": (_START + pd.to_timedelta(np.sort(rng.integers(_DAYS, size=num_orders)), "D")).as_unit("ns"),
    }
    tables = {
        SEEDS: Table(pd.DataFrame(customers), {}, "id"),
        "products": Table(pd.DataFrame(products), {}, "id"),
        "orders": Table(pd.DataFrame(orders), {"customer": SEEDS, "product": "products"}, "id", "time"),
    }
    kinds = {
        SEEDS: {"age": stype.numerical, "region": stype.categorical, "born": stype.timestamp},
        "products": {"price": stype.numerical, "tags": stype.multicategorical, "text": stype.embedding},
        "orders": {"amount": stype.numerical, "time": stype.timestamp},
    }
    graph, statistics = make_pkey_fkey_graph(Database(tables), kinds)
    graph[SEEDS].y = torch.from_numpy(customers["age"] < 40).float()
    return graph, statistics


def _snapshot(graph: HeteroData, num_orders: int) -> HeteroData:
    """The shop after so many orders, with the attributes of a temporal sample whose seeds are half the customers."""
    batch = graph.subgraph({"orders": torch.arange(num_orders)})
    num_seeds = batch[SEEDS].num_nodes // 2
    batch[SEEDS].seed_time = batch["orders"].time.max() + 3600 * torch.arange(num_seeds)
    batch[SEEDS].batch_size = num_seeds
    for store in batch.node_stores:
        store.batch = torch.arange(store.num_nodes) % num_seeds
    return batch
