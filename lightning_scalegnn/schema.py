"""What a module's inputs and outputs stand for. It travels with the module and its checkpoints to later graphs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import lightning.pytorch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_scalegnn.graph import AnyGraph, Graph, NodeKey, TypedGraph, node_sets
from lightning_scalegnn.graph.columns import Columns
from lightning_scalegnn.graph.stored import StoredGraph

KEY, VERSION = "scalegnn_schema", 1
_ATTRIBUTE = "_scalegnn_schema"  # of a module


class NodeSchema(NamedTuple):
    """Of one node type. `ids` is a checksum of the ids in the user's files, in their order."""

    columns: Columns | None = None
    class_names: list[str] | None = None
    num_nodes: int = 0
    ids: list[int] | None = None


Schema: TypeAlias = dict[NodeKey, NodeSchema]


def of_graph(graph: AnyGraph) -> Schema:
    return {key: _of_nodes(nodes) for key, nodes in node_sets(graph).items()}


def _of_nodes(nodes: Graph) -> NodeSchema:
    ids = nodes.store.ids_checksum if isinstance(nodes, StoredGraph) else None
    return NodeSchema(nodes.columns, nodes.class_names, nodes.num_nodes, ids)


def of_module(module: object) -> Schema | None:
    return loaded(entry_of(module))


def remember(module: object, schema: Schema | None) -> None:
    """In plain values, so that a pickled module does not need this package."""
    if state := saved(schema):
        setattr(module, _ATTRIBUTE, state)
    else:
        vars(module).pop(_ATTRIBUTE, None)


def saved(schema: Schema | None) -> dict[str, Any]:
    """A checkpoint's entry, unless the graph has no names at all."""
    if not schema or not any(own.columns or own.class_names or own.ids for own in schema.values()):
        return {}
    types = [
        own._asdict() | {"type": key, "columns": own.columns and own.columns.as_plain()} for key, own in schema.items()
    ]
    return {KEY: {"version": VERSION, "node_types": types}}


def loaded(state: Mapping[str, Any]) -> Schema | None:
    if (entry := state.get(KEY)) is None:
        return {None: NodeSchema(class_names=state["class_names"])} if state.get("class_names") else None
    if entry["version"] > VERSION:
        raise ValueError(
            f"The checkpoint describes its columns in format {entry['version']}, but this lightning-scalegnn reads up "
            f"to {VERSION}. Upgrade the package."
        )
    return {
        own["type"]: NodeSchema(Columns.of_plain(own["columns"]), own["class_names"], own["num_nodes"], own["ids"])
        for own in entry["node_types"]
    }


def entry_of(module: object) -> dict[str, Any]:
    """For the top level of a checkpoint, since one of weights alone has no DataModule's state."""
    return getattr(module, _ATTRIBUTE, {})


def in_checkpoint(checkpoint: Mapping[str, Any]) -> Schema | None:
    """A DataModule's state is under the name of its class."""
    states = (state for state in (checkpoint, *checkpoint.values()) if isinstance(state, Mapping) and KEY in state)
    return loaded(next(states, checkpoint.get("ScaleGNNDataModule", {})))


class KeepsSchema(lightning.pytorch.LightningModule):
    """Under any strategy, also in a checkpoint of weights alone."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(entry_of(self))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        remember(self, in_checkpoint(checkpoint))


def matched(graph: AnyGraph, schema: Schema) -> AnyGraph:
    """The graph with the columns that the module was trained on. It is the same object if it has those already."""
    nodes = {key: _matched(own, schema.get(key, NodeSchema()).columns) for key, own in node_sets(graph).items()}
    if isinstance(graph, Graph):
        return nodes[None]
    typed = {key: own for key, own in nodes.items() if key is not None}
    return graph if typed == graph.nodes else TypedGraph(typed, graph.relations, graph.others)


def _matched(nodes: Graph, wanted: Columns | None) -> Graph:
    own = nodes.store.columns if isinstance(nodes, StoredGraph) else None
    wanted = wanted or own
    if wanted is None or wanted == nodes.columns or (own is None and wanted == Columns([], {})):
        return nodes
    if own is not None and isinstance(nodes, StoredGraph) and own.are_numbered() == wanted.are_numbered():
        return nodes.with_columns(wanted)
    if wanted.categories:
        raise ValueError(
            f"The model was trained on the categories of {list(wanted.categories)}, but this graph's columns have no "
            "names. Convert it from a table with a header, and pass `--categorical-columns`."
        )
    if "columns" not in nodes.warned_of:
        nodes.warned_of.add("columns")
        rank_zero_warn(
            "The graph's columns or the model's have no names, so they are taken in the order that they have."
        )
    return nodes


def check_classes(graph: AnyGraph, schema: Schema) -> None:
    """Each store numbers its own text labels, so a number may stand for another class than in training."""
    for key, nodes in node_sets(graph).items():
        trained = schema.get(key, NodeSchema()).class_names or []
        for number, (theirs, ours) in enumerate(zip(trained, nodes.class_names or [], strict=False)):
            if theirs != ours:
                raise ValueError(
                    f"Class {number} is {theirs!r} in the checkpoint, but {ours!r} in this graph. Convert tables with "
                    "the same set of labels, or `fit` anew after `load_from_checkpoint`."
                )


def check_nodes(graph: AnyGraph, schema: Schema, module: nn.Module) -> None:
    """An embedding for each node is of no use where the nodes are numbered otherwise."""
    tables = {layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)}
    total = sum(trained.num_nodes for trained in schema.values())
    for key, own in of_graph(graph).items():
        trained = schema.get(key, NodeSchema())
        if trained.ids and own.ids and own.ids != trained.ids and tables & {trained.num_nodes, total}:
            raise ValueError(
                f"The model has an embedding for each of the {trained.num_nodes:,} {key or 'node'} ids that it was "
                f"trained on, but this graph has {own.num_nodes:,} other ones, or has them in another order. Fit it on "
                "this graph, or convert with the same table of nodes."
            )
