"""Ready-made LightningModules that predict links. They are plain PyG, so they run under any strategy."""

from collections.abc import Iterator
from typing import Any

import lightning.pytorch
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch_geometric.data import HeteroData
from torch_geometric.utils import scatter

from lightning_scalegnn.graph.attributes import offsets_name
from lightning_scalegnn.ranking import rank_links
from lightning_scalegnn.sampling.walks import first_ids

UNTYPED = "node"  # the name of the one type of a graph without types
_MIXERS = (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)  # SplitMix64's multipliers, as signed numbers


class HashedEmbeddingBag(nn.EmbeddingBag):
    """An `EmbeddingBag` that takes any 64-bit ids, and hashes them into its rows."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        ids = input.long()
        for mixer, shift in zip(_MIXERS, (30, 27), strict=True):
            ids = (ids ^ (ids >> shift) & ((1 << 64 - shift) - 1)) * mixer
        return super().forward(((ids >> 31) & 0x1FFFFFFFF ^ ids) % self.num_embeddings, offsets, per_sample_weights)


class _Table(nn.Embedding):
    """torch's unit variance would drown the dot products."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.1)


def _make_room(table: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Loading into a weight on the `meta` device would drop the values."""
    if table.weight.is_meta and f"{prefix}weight" in state and not state[f"{prefix}weight"].is_meta:
        table.weight = nn.Parameter(torch.empty_like(table.weight, device="cpu"))


class _LinkPredictor(lightning.pytorch.LightningModule):
    """Scores a pair by the dot product of its ends' embeddings."""

    def _check_options(self) -> None:
        options = self.hparams
        if options["num_nodes"] is None:
            raise ValueError(
                f"{type(self).__name__} needs `num_nodes`: the number of nodes, by type if there are types."
            )
        for name in ("channels", "num_layers", "k", "buckets"):
            if options.get(name, 1) < 1:
                raise ValueError(f"`{name}` is {options[name]}, but must be 1 or more.")
        self.counts: dict[str, int] = _by_type(options["num_nodes"])

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """The embeddings of the batch's nodes, by type."""
        raise NotImplementedError

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        kind, links = self._links(batch)
        loss = self._loss(self(batch), kind, links)
        self.log("train_loss", loss, prog_bar=True, batch_size=links.edge_label_index.size(1))
        return loss

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if any("edge_label_index" in store for _, store in _edge_stores(batch)):
            self._score(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._score(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int) -> Any:
        """Each node's embedding; by type, if there are types."""
        return self(batch) if isinstance(batch, HeteroData) else self(batch)[UNTYPED]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.hparams["lr"], fused=self._may_fuse())

    def _may_fuse(self) -> bool:
        """One pass over a table is several times faster than Adam's usual seven."""
        is_clipped_in_amp = self.trainer.gradient_clip_val and self.trainer.precision.endswith("mixed")
        return not is_clipped_in_amp and all(type(parameter) is nn.Parameter for parameter in self.parameters())

    def _table(self, rows: int, kind: Any = _Table, **options: Any) -> Any:
        table = kind(rows, self.hparams["channels"], device="meta" if self.hparams["meta_tables"] else None, **options)
        table.register_load_state_dict_pre_hook(_make_room)
        return table

    def _loss(self, z: dict[str, Tensor], kind: tuple[str, str, str], links: Any) -> Tensor:
        """For triplets a softmax over the target and its negatives, which for one is Bayesian personalised ranking."""
        sources, targets = z[kind[0]][links.edge_label_index[0]], z[kind[2]][links.edge_label_index[1]]
        if "dst_neg_index" in links:
            wrong = links.dst_neg_index
            columns = wrong.unbind(1) if wrong.ndim == 2 else [wrong]
            rivals = torch.stack([(sources * z[kind[2]][column]).sum(-1) for column in columns], 1)
            losses = F.softplus(rivals.logsumexp(1) - (sources * targets).sum(-1))
        elif "edge_label" in links:
            scores = (sources * targets).sum(-1)
            losses = F.binary_cross_entropy_with_logits(
                scores, (links.edge_label > 0).to(scores.dtype), reduction="none"
            )
        else:
            raise ValueError("The pairs to train on have no negatives. Pass `neg_sampling` to the DataModule.")
        return losses.sum() / max(losses.numel(), 1)

    def _links(self, batch: Any) -> tuple[tuple[str, str, str], Any]:
        found = [(kind, store) for kind, store in _edge_stores(batch) if "edge_label_index" in store]
        if len(found) != 1:
            raise ValueError(
                f"{type(self).__name__} needs pairs to predict on one edge type, but got them on {len(found)}. "
                "To train on the graph's edges, pass `neg_sampling` to the DataModule; to evaluate, give the graph a "
                "`val_edge_label_index` or `test_edge_label_index`."
            )
        return found[0]

    def _score(self, batch: Any, split: str) -> None:
        """Each source ranks all the targets that it has no edge to."""
        (kind, links), z, k = self._links(batch), self(batch), self.hparams["k"]
        positives = links.edge_label_index[:, links.edge_label > 0] if "edge_label" in links else links.edge_label_index
        scores = rank_links(z[kind[0]], z[kind[2]], positives, k, exclude=links.edge_index)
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
        self.save_hyperparameters()
        self._check_options()
        self.tables = nn.ModuleList(self._table(count) for count in self.counts.values())
        self.mean = gnn.SimpleConv(aggr="mean")

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return self._propagated(batch, self._own(batch))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        (kind, links), own = self._links(batch), self._own(batch)
        ends = [(kind[0], links.edge_label_index[0]), (kind[2], links.edge_label_index[1])]
        ends += [(kind[2], links.dst_neg_index)] if "dst_neg_index" in links else []
        lengths = {end: own[end].norm(dim=1).square() for end in dict.fromkeys(kind[::2])}
        penalty = sum(lengths[end][index].sum() / max(index.numel(), 1) for end, index in ends)
        loss = self._loss(self._propagated(batch, own), kind, links) + self.hparams["l2"] / 2 * penalty
        self.log("train_loss", loss, prog_bar=True, batch_size=links.edge_label_index.size(1))
        return loss

    def _own(self, batch: Any) -> dict[str, Tensor]:
        stores = dict(_node_stores(batch))
        return {kind: table(stores[kind].n_id) for kind, table in zip(self.counts, self.tables, strict=True)}

    def _propagated(self, batch: Any, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """(D^-1/2 A D^-1/2)^l is D^1/2 (D^-1 A)^l D^-1/2, so all hops are plain means."""
        into = {kind[2]: (kind[0], store.edge_index) for kind, store in _edge_stores(batch)}
        if into.keys() != own.keys() or len(into) != len(list(_edge_stores(batch))):
            raise ValueError(
                f"LightGCN needs one edge type into each of the node types {list(own)}, but the graph has "
                f"{[kind for kind, _ in _edge_stores(batch)]}. Add the reverse edges, with `ToUndirected` or "
                "`scalegnn convert --undirected`, and drop other types."
            )
        roots = {}
        for kind, (_, edge_index) in into.items():
            degrees = scatter(torch.ones_like(edge_index[1]), edge_index[1], dim_size=len(own[kind]))
            roots[kind] = degrees.to(own[kind].dtype).sqrt()[:, None]
        hop = {kind: x * torch.where(roots[kind] > 0, 1 / roots[kind], 0) for kind, x in own.items()}
        sums: dict[str, Tensor] = {}
        for _ in range(layers := self.hparams["num_layers"]):
            hop = {kind: self.mean((hop[source], hop[kind]), edges) for kind, (source, edges) in into.items()}
            sums = {kind: sums[kind] + x if sums else x for kind, x in hop.items()}
        return {kind: torch.addcmul(x, sums[kind], roots[kind]) / (layers + 1) for kind, x in own.items()}


class LinkSAGE(_LinkPredictor):
    """A `SAGEConv` for each edge type and layer. A node starts from its features and slots, or else from its own row.

    Args:
        num_nodes: By type, if there are types. The command line reads it, and the next three, from the graph.
        edge_types: `None` in a graph without types.
        in_channels: The width of `x`, for each type that has one.
        slots: The names of each type's lists of ids.
        channels: The width of all layers.
        num_layers: Hops.
        buckets: The rows of the table that each slot is hashed into.
        lr: Adam's learning rate.
        k: Validation and test score the best `k` targets of each source.
        meta_tables: Build the tables on the `meta` device, so that only their shards ever exist.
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
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self._check_options()
        widths, self.slots = _by_type(in_channels or {}), _by_type(slots or {})
        self.inputs, self.bags = nn.ModuleList(), nn.ModuleList()
        for kind, count in self.counts.items():
            self.inputs.append(nn.Linear(widths[kind], channels) if kind in widths else self._table(count))
            self.bags.append(nn.ModuleList(self._table(buckets, HashedEmbeddingBag) for _ in self.slots.get(kind, ())))
        kinds = [tuple(kind) for kind in edge_types or [[UNTYPED, "to", UNTYPED]]]
        self.convs = nn.ModuleList(
            gnn.HeteroConv({kind: gnn.SAGEConv(channels, channels) for kind in kinds}) for _ in range(num_layers)
        )

    def forward(self, batch: Any) -> dict[str, Tensor]:
        stores, x = dict(_node_stores(batch)), {}
        for kind, first, bags in zip(self.counts, self.inputs, self.bags, strict=True):
            store = stores[kind]
            x[kind] = first(store.x.to(self.dtype) if isinstance(first, nn.Linear) else store.n_id)
            for name, bag in zip(self.slots.get(kind, ()), bags, strict=True):  # type: ignore[call-overload]
                x[kind] = x[kind] + bag(store[name], store[offsets_name(name)])
        edges = {kind: store.edge_index for kind, store in _edge_stores(batch)}
        for depth, conv in enumerate(self.convs):
            heard = conv({kind: F.relu(rows) for kind, rows in x.items()} if depth else x, edges)
            x = {kind: rows + heard[kind] if kind in heard else rows for kind, rows in x.items()}
        return x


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
        self.save_hyperparameters()
        self._check_options()
        self.nowhere = sum(self.counts.values())  # where a walk is after a dead end
        self.table = self._table(self.nowhere + 1, sparse=True)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        stores = dict(_node_stores(batch))
        return {kind: self.table(stores[kind].n_id + first) for kind, first in first_ids(self.counts).items()}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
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


def _by_type(value: Any) -> dict[str, Any]:
    return dict(value) if isinstance(value, dict) else {UNTYPED: value}


def _node_stores(batch: Any) -> Iterator[tuple[str, Any]]:
    return iter(batch.node_items() if isinstance(batch, HeteroData) else [(UNTYPED, batch)])


def _edge_stores(batch: Any) -> Iterator[tuple[tuple[str, str, str], Any]]:
    return iter(batch.edge_items() if isinstance(batch, HeteroData) else [((UNTYPED, "to", UNTYPED), batch)])
