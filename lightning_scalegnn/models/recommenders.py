"""Ready-made LightningModules that predict links. They are plain PyG, so they run under any strategy."""

from typing import Any

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import EdgeStorage, NodeStorage
from torch_geometric.utils import scatter

from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.graph import EdgeType, NodeKey, offsets_name
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.models.encoder import Encoder
from lightning_scalegnn.models.ready_made import ReadyMade
from lightning_scalegnn.ranking import rank_links
from lightning_scalegnn.sampling import served
from lightning_scalegnn.sampling.walks import first_ids

UNTYPED = "node"  # the name of the one type of a graph without types
_UNTYPED_EDGES = (UNTYPED, "to", UNTYPED)
_MIXERS = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)  # SplitMix64's multipliers, as signed numbers


class HashedEmbeddingBag(nn.EmbeddingBag):
    """An `EmbeddingBag` that takes any 64-bit ids, and hashes them into its rows."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        ids = input.long()
        for mixer, shift in zip(_MIXERS, (30, 27), strict=True):
            ids = (ids ^ (ids >> shift) & ((1 << 64 - shift) - 1)) * mixer
        return super().forward(((ids >> 31) & 0x1FFFFFFFF ^ ids) % self.num_embeddings, offsets, per_sample_weights)


class NodeEmbedding(nn.Embedding):
    """A table with a row for each node. It starts small, as torch's unit variance would drown the dot products."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1)


def _make_room(table: nn.Embedding | nn.EmbeddingBag, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Loading into a weight on the `meta` device would drop the values."""
    if table.weight.is_meta and f"{prefix}weight" in state and not state[f"{prefix}weight"].is_meta:
        table.weight = nn.Parameter(torch.empty_like(table.weight, device="cpu"))


class _LinkPredictor(ReadyMade):
    """Scores a pair by the dot product of its ends' embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()  # It finds the subclass's arguments on the stack.
        options = self.hparams
        if options["num_nodes"] is None:
            raise ValueError(
                f"{type(self).__name__} needs `num_nodes`: the number of nodes, by type if there are types."
            )
        for name in ("channels", "num_layers", "k", "buckets"):
            if options.get(name, 1) < 1:
                raise ValueError(f"`{name}` is {options[name]}, but must be 1 or more.")
        self.counts: dict[str, int] = _by_type(options["num_nodes"])

    def forward(self, batch: Data | HeteroData) -> dict[str, Tensor]:
        """The embeddings of the batch's nodes, by type."""
        raise NotImplementedError

    def training_step(self, batch: Data | HeteroData, batch_idx: int) -> Tensor:
        edge_type, links = self._links(batch)
        loss = self._loss(self(batch), edge_type, links)
        if num_pairs := links.edge_label_index.size(1):
            self.log("train_loss", loss, prog_bar=True, batch_size=num_pairs)
        return loss

    def validation_step(self, batch: Data | HeteroData, batch_idx: int) -> None:
        if any("edge_label_index" in store for store in _edge_stores(batch).values()):
            self._score(batch, "val")

    def test_step(self, batch: Data | HeteroData, batch_idx: int) -> None:
        self._score(batch, "test")

    def predict_step(self, batch: Data | HeteroData, batch_idx: int) -> Tensor | dict[str, Tensor]:
        """Each node's embedding; by type, if there are types."""
        return self(batch) if isinstance(batch, HeteroData) else self(batch)[UNTYPED]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        is_clipped_in_amp = self.trainer.gradient_clip_val and self.trainer.precision.endswith("mixed")
        tables = getattr(self.trainer.strategy, "_tables", None)
        is_offloaded = tables is not None and tables.are_offloaded  # The fused step would load all rows at once.
        is_ordinary = all(type(parameter) in (nn.Parameter, TableWeight) for parameter in self.parameters())
        may_fuse = is_ordinary and not is_clipped_in_amp and not is_offloaded
        # One pass over a table is several times faster than Adam's usual seven.
        return torch.optim.Adam(self.parameters(), self.hparams["lr"], fused=may_fuse)

    def _table(self, rows: int, table_class: type[nn.Module] = NodeEmbedding, **options: bool) -> nn.Module:
        device = "meta" if self.hparams["meta_tables"] else None
        table = table_class(rows, self.hparams["channels"], device=device, **options)
        table.register_load_state_dict_pre_hook(_make_room)
        return table

    def _loss(self, z: dict[str, Tensor], edge_type: EdgeType, links: Data | EdgeStorage) -> Tensor:
        """For triplets a softmax over the target and its negatives, which for one is Bayesian personalised ranking."""
        sources, targets = z[edge_type[0]][links.edge_label_index[0]], z[edge_type[2]][links.edge_label_index[1]]
        if "dst_neg_index" in links:
            wrong = links.dst_neg_index
            columns = wrong.unbind(1) if wrong.ndim == 2 else [wrong]
            rivals = torch.stack([(sources * z[edge_type[2]][column]).sum(-1) for column in columns], 1)
            losses = F.softplus(rivals.logsumexp(1) - (sources * targets).sum(-1))
        elif "edge_label" in links:
            scores, is_link = (sources * targets).sum(-1), links.edge_label > 0
            losses = F.binary_cross_entropy_with_logits(scores, is_link.to(scores.dtype), reduction="none")
        else:
            raise ValueError("The pairs to train on have no negatives. Pass `neg_sampling` to the DataModule.")
        return losses.sum() / max(losses.numel(), 1)

    def _links(self, batch: Data | HeteroData) -> tuple[EdgeType, Data | EdgeStorage]:
        stores = {
            edge_type: _with_triplets(batch, edge_type, store) for edge_type, store in _edge_stores(batch).items()
        }
        found = [(edge_type, store) for edge_type, store in stores.items() if "edge_label_index" in store]
        if len(found) != 1:
            raise ValueError(
                f"{type(self).__name__} needs pairs to predict on one edge type, but got them on {len(found)}. "
                "To train on the graph's edges, pass `neg_sampling` to the DataModule; to evaluate, give the graph a "
                "`val_edge_label_index` or `test_edge_label_index`."
            )
        return found[0]

    def _score(self, batch: Data | HeteroData, split: str) -> None:
        """Each source ranks all the targets that it has no edge to."""
        (source, _, target), links = self._links(batch)
        is_from_own_loader = not isinstance(getattr(self.trainer, "datamodule", None), ScaleGNNDataModule)
        if served.is_sample(batch) or ("input_id" in links and is_from_own_loader):
            raise ValueError(
                f"{type(self).__name__} ranks all targets, which needs the whole graph. Drop `time_attr`, "
                "`eval_batch_size` and `eval_num_neighbors`, or write a module of your own. Fan-outs that are 0 in "
                "only some hops lead to samples too, unless you pass `eval_num_neighbors='all'`."
            )
        z = self(batch)
        positives = links.edge_label_index[:, links.edge_label > 0] if "edge_label" in links else links.edge_label_index
        scores = rank_links(z[source], z[target], positives, self.hparams["k"], exclude=links.edge_index)
        for name, score in scores.items():
            self.log(f"{split}_{name}", score, prog_bar=name == "recall", batch_size=1)


class LightGCN(_LinkPredictor):
    """An embedding for each node, averaged with its normalised sums over one to `num_layers` hops (He et al., 2020).

    A typed graph must have one edge type into each node type, such as purchases and their reverse.

    Args:
        num_nodes: By type, if there are types. The command line reads it from the graph.
        channels: An embedding's width.
        num_layers: Hops.
        lr: Adam's learning rate.
        l2: The weight of the squared lengths of each pair's own embeddings in the loss.
        k: Validation and test score the best `k` targets of each source.
        meta_tables: Build the tables on the `meta` device, so that only their shards ever exist.
    """

    def __init__(
        self,
        num_nodes: int | dict[str, int] | None = None,
        channels: int = 64,
        num_layers: int = 3,
        lr: float = 0.01,
        l2: float = 1e-4,
        k: int = 20,
        meta_tables: bool = False,
    ) -> None:
        super().__init__()
        self.tables = nn.ModuleList(self._table(count) for count in self.counts.values())
        self.mean = gnn.SimpleConv(aggr="mean")

    def forward(self, batch: Data | HeteroData) -> dict[str, Tensor]:
        return self._propagated(batch, self._own(batch))

    def training_step(self, batch: Data | HeteroData, batch_idx: int) -> Tensor:
        (edge_type, links), own = self._links(batch), self._own(batch)
        source, _, target = edge_type
        ends = [(source, links.edge_label_index[0]), (target, links.edge_label_index[1])]
        if "dst_neg_index" in links:
            ends.append((target, links.dst_neg_index))
        lengths = {end: own[end].norm(dim=1).square() for end in dict.fromkeys((source, target))}
        penalty = sum(lengths[end][index].sum() / max(index.numel(), 1) for end, index in ends)
        loss = self._loss(self._propagated(batch, own), edge_type, links) + self.hparams["l2"] / 2 * penalty
        if num_pairs := links.edge_label_index.size(1):
            self.log("train_loss", loss, prog_bar=True, batch_size=num_pairs)
        return loss

    def _own(self, batch: Data | HeteroData) -> dict[str, Tensor]:
        nodes, tables = _node_stores(batch), zip(self.counts, self.tables, strict=True)
        return {node_type: table(nodes[node_type].n_id) for node_type, table in tables}

    def _propagated(self, batch: Data | HeteroData, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """(D^-1/2 A D^-1/2)^l is D^1/2 (D^-1 A)^l D^-1/2, so all hops are plain means."""
        stores = _edge_stores(batch)
        into = {target: (source, store.edge_index) for (source, _, target), store in stores.items()}
        if into.keys() != own.keys() or len(into) != len(stores):
            raise ValueError(
                f"LightGCN needs one edge type into each of the node types {list(own)}, but the graph has "
                f"{list(stores)}. Add the reverse edges, with `ToUndirected` or `scalegnn convert --undirected`, and "
                "drop other types."
            )
        roots = {}
        for target, (_, edge_index) in into.items():
            degrees = scatter(torch.ones_like(edge_index[1]), edge_index[1], dim_size=len(own[target]))
            roots[target] = degrees.to(own[target].dtype).sqrt()[:, None]
        hop = {target: x * torch.where(roots[target] > 0, 1 / roots[target], 0) for target, x in own.items()}
        sums: dict[str, Tensor] = {}
        for _ in range(layers := self.hparams["num_layers"]):
            hop = {target: self.mean((hop[source], hop[target]), edges) for target, (source, edges) in into.items()}
            sums = {target: sums[target] + x if sums else x for target, x in hop.items()}
        return {target: torch.addcmul(x, sums[target], roots[target]) / (layers + 1) for target, x in own.items()}


class LinkSAGE(_LinkPredictor):
    """A `SAGEConv` for each edge type and layer. A node starts from its features and lists, or else from its own row.

    Args:
        num_nodes: By type, if there are types. The command line reads it, and the next three, from the graph.
        edge_types: `None` in a graph without types.
        in_channels: The width of `x`, for each type that has one.
        slots: The names of each type's lists of ids.
        channels: The width of all layers.
        num_layers: Hops.
        buckets: The rows of the table that each list is hashed into.
        lr: Adam's learning rate.
        k: Validation and test score the best `k` targets of each source.
        meta_tables: Build the tables on the `meta` device, so that only their shards ever exist.
        standardize: `True` standardises the features, and `False` does not. Both fill in missing values.
        categories: For each type that has `categories`, each column's number of values.
    """

    def __init__(
        self,
        num_nodes: int | dict[str, int] | None = None,
        edge_types: list[list[str]] | None = None,
        in_channels: int | dict[str, int] | None = None,
        slots: list[str] | dict[str, list[str]] | None = None,
        channels: int = 64,
        num_layers: int = 2,
        buckets: int = 1 << 20,
        lr: float = 0.003,
        k: int = 20,
        meta_tables: bool = False,
        standardize: bool | None = None,
        categories: list[int] | dict[str, list[int]] | None = None,
    ) -> None:
        super().__init__()
        widths, self.slots = _by_type(in_channels or {}), _by_type(slots or {})
        self.inputs, self.bags, self._type_encoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for node_type, count in self.counts.items():
            encoder = Encoder(widths.get(node_type, 0), _by_type(categories or {}).get(node_type), standardize)
            self._type_encoders.append(encoder)
            self.inputs.append(
                nn.Linear(encoder.out_channels, channels) if encoder.out_channels else self._table(count)
            )
            lists = self.slots.get(node_type, ())
            self.bags.append(nn.ModuleList(self._table(buckets, HashedEmbeddingBag) for _ in lists))
        keys = [tuple(edge_type) for edge_type in edge_types or [list(_UNTYPED_EDGES)]]
        self.convs = nn.ModuleList(
            gnn.HeteroConv({key: gnn.SAGEConv(channels, channels) for key in keys}) for _ in range(num_layers)
        )

    def forward(self, batch: Data | HeteroData) -> dict[str, Tensor]:
        x = {}
        for node_type, encoder, first, bags in zip(
            self.counts, self._type_encoders, self.inputs, self.bags, strict=True
        ):
            store = _node_stores(batch)[node_type]
            is_encoded = isinstance(first, nn.Linear)
            x[node_type] = first(
                encoder(store.get("x"), store.get("categories"), self.dtype) if is_encoded else store.n_id
            )
            for name, bag in zip(self.slots.get(node_type, ()), bags.children(), strict=True):
                x[node_type] = x[node_type] + bag(store[name], store[offsets_name(name)])
        edges = {edge_type: store.edge_index for edge_type, store in _edge_stores(batch).items()}
        for depth, conv in enumerate(self.convs):
            heard = conv({node_type: F.relu(rows) for node_type, rows in x.items()} if depth else x, edges)
            x = {node_type: rows + heard[node_type] if node_type in heard else rows for node_type, rows in x.items()}
        return x

    def _encoders(self) -> dict[NodeKey, Encoder]:
        keys = list(self.counts) if isinstance(self.hparams["num_nodes"], dict) else [None]
        return dict(zip(keys, self._type_encoders, strict=True))  # type: ignore[arg-type]


class MetaPath2Vec(_LinkPredictor):
    """Skip-gram with negative sampling on the DataModule's `walks` (Dong, Chawla and Swami, 2017).

    Args:
        num_nodes: Of each type on the metapath. The command line reads it from the graph.
        channels: An embedding's width.
        lr: SparseAdam's learning rate.
        k: Validation and test score the best `k` targets of each source.
        meta_tables: Build the table on the `meta` device, so that only its shards ever exist.
    """

    def __init__(
        self,
        num_nodes: int | dict[str, int] | None = None,
        channels: int = 64,
        lr: float = 0.02,
        k: int = 20,
        meta_tables: bool = False,
    ) -> None:
        super().__init__()
        self.nowhere = sum(self.counts.values())  # where a walk is after a dead end
        self.table = self._table(self.nowhere + 1, sparse=True)

    def forward(self, batch: Data | HeteroData) -> dict[str, Tensor]:
        nodes, firsts = _node_stores(batch), first_ids(self.counts)
        return {node_type: self.table(nodes[node_type].n_id + first) for node_type, first in firsts.items()}

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        if not isinstance(batch, tuple | list):
            raise ValueError("MetaPath2Vec trains on random walks. Pass `walks` to the DataModule.")
        loss = self._skip_gram(batch[0], -1) + self._skip_gram(batch[1], 1)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(batch[0]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SparseAdam(list(self.parameters()), self.hparams["lr"])

    def _skip_gram(self, windows: Tensor, sign: int) -> Tensor:
        centres, contexts = self.table(windows[:, :1]), self.table(windows[:, 1:])
        is_real = windows[:, 1:] != self.nowhere
        return (F.softplus(sign * (centres * contexts).sum(-1)) * is_real).sum() / is_real.sum().clamp(min=1)


def _by_type(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict) else {UNTYPED: value}


def _node_stores(batch: Data | HeteroData) -> dict[str, Data | NodeStorage]:
    return dict(batch.node_items()) if isinstance(batch, HeteroData) else {UNTYPED: batch}


def _edge_stores(batch: Data | HeteroData) -> dict[EdgeType, Data | EdgeStorage]:
    return dict(batch.edge_items()) if isinstance(batch, HeteroData) else {_UNTYPED_EDGES: batch}


def _with_triplets(batch: Data | HeteroData, edge_type: EdgeType, store: Data | EdgeStorage) -> Data | EdgeStorage:
    """Neighbourhoods have their triplets on the nodes, as PyG's loader does."""
    sources, targets = (_node_stores(batch)[node_type] for node_type in edge_type[::2])
    if "input_id" not in store or "edge_label_index" in store or "src_index" not in sources:
        return store
    pairs = torch.stack([sources.src_index, targets.dst_pos_index])
    return Data(edge_label_index=pairs, dst_neg_index=targets.dst_neg_index)
