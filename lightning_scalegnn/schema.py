"""What a module's inputs and outputs stand for. It travels with the module and its checkpoints to later graphs."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_scalegnn.graph import AnyGraph, Graph, StoreKey, TypedGraph, edge_sets, ends, node_sets, stores
from lightning_scalegnn.graph.columns import Columns
from lightning_scalegnn.graph.stored import StoredGraph

KEY, VERSION = "scalegnn_schema", 2
_FLAGS = {"y": "--label-columns", "edge_attr": "--edge-feature-columns", "edge_weight": "--weight-column"}
_ATTRIBUTE = "_scalegnn_schema"  # of a module
_MOSTLY = 0.9  # of the edges


class TypeSchema(NamedTuple):
    """Of one type, of nodes or of edges.

    Attributes:
        ids: A checksum of the ids in the user's files, in their order.
        names: The tables' columns that make up other attributes than `x` and `categories`, and the edges' `ends`.
        reciprocity: In a store, the share of the edges that have a reverse, where both ends are of one type.
        has_added_reverses: Whether the conversion added some.
        time_unit: What the times from `--time-column` count.
        split: In a store, a checksum of its `train_mask`.
    """

    columns: Columns | None = None
    class_names: list[str] | None = None
    num_nodes: int = 0
    ids: list[int] | None = None
    names: dict[str, list[str]] | None = None
    reciprocity: float | None = None
    has_added_reverses: bool = False
    time_unit: str | None = None
    split: int | None = None


Schema: TypeAlias = dict[StoreKey, TypeSchema]


def of_graph(graph: AnyGraph) -> Schema:
    return {key: _of_type(key, own) for key, own in stores(graph).items()}


def _of_type(key: StoreKey, own: Graph) -> TypeSchema:
    if not isinstance(own, StoredGraph):
        return TypeSchema(num_nodes=own.num_nodes)
    source, target = ends(key)
    return TypeSchema(
        own.columns,
        own.class_names,
        own.num_nodes,
        own.store.ids_checksum,
        own.store.manifest.get("names"),
        own.reciprocity if source == target and own.num_edges else None,
        own.store.summary["added_edges"] > 0,
        own.conversion.time_unit,
        own.store.checksum_of("train_mask"),
    )


def of_module(module: object) -> Schema | None:
    return loaded(entry_of(module))


def remember(module: object, schema: Schema | None) -> None:
    """In plain values, so that a pickled module does not need this package."""
    if state := saved(schema):
        setattr(module, _ATTRIBUTE, state)
    else:
        vars(module).pop(_ATTRIBUTE, None)


def saved(schema: Schema | None) -> dict[str, Any]:
    """A checkpoint's entry, unless it would tell only the graph's size."""
    if not schema or all(own == TypeSchema(num_nodes=own.num_nodes) for own in schema.values()):
        return {}
    types = [
        own._asdict() | {"type": key, "columns": own.columns and own.columns.as_plain()} for key, own in schema.items()
    ]
    return {KEY: {"version": VERSION, "types": types}}


def loaded(state: Mapping[str, Any]) -> Schema | None:
    if (entry := state.get(KEY)) is None:  # A checkpoint of 0.1.0 has at most the names of its classes.
        return {None: TypeSchema(class_names=state["class_names"])} if state.get("class_names") else None
    if entry["version"] > VERSION:
        raise ValueError(
            f"The checkpoint describes its columns in format {entry['version']}, but this lightning-scalegnn reads up "
            f"to {VERSION}. Upgrade the package."
        )
    schema: Schema = {}
    for own in entry["types"]:
        fields = {name: own[name] for name in TypeSchema._fields if name in own}  # Format 1 has fewer.
        fields["columns"] = Columns.of_plain(own["columns"])
        schema[own["type"]] = TypeSchema(**fields)
    return schema


def entry_of(module: object) -> dict[str, Any]:
    """For the top level of a checkpoint, since one of weights alone has no DataModule's state."""
    return getattr(module, _ATTRIBUTE, {})


def in_checkpoint(checkpoint: Mapping[str, Any]) -> Schema | None:
    """A DataModule's state is under the name of its class."""
    states = (state for state in (checkpoint, *checkpoint.values()) if isinstance(state, Mapping) and KEY in state)
    return loaded(next(states, checkpoint.get("ScaleGNNDataModule", {})))


def matched(graph: AnyGraph, schema: Schema) -> AnyGraph:
    """The graph with the columns that the module was trained on. It is the same object if it has those already."""
    nodes = {key: _matched(own, schema.get(key, TypeSchema()).columns) for key, own in node_sets(graph).items()}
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
        trained = schema.get(key, TypeSchema()).class_names or []
        if trained and nodes.columns and "y" in nodes.attributes and not nodes.class_names:
            raise ValueError(
                "The checkpoint's classes have names, but this graph's are numbers. Convert the same labels."
            )
        for number, (theirs, ours) in enumerate(zip(trained, nodes.class_names or [], strict=False)):
            if theirs != ours:
                raise ValueError(
                    f"Class {number} is {theirs!r} in the checkpoint, but {ours!r} in this graph. Convert tables with "
                    "the same set of labels, or `fit` anew after `load_from_checkpoint`."
                )


def check_names(graph: AnyGraph, schema: Schema, attributes: Sequence[str]) -> None:
    """Flags list these columns, so they are in the order of training once the flag is."""
    for (key, own), attribute in product(of_graph(graph).items(), attributes):
        wanted = (schema.get(key, TypeSchema()).names or {}).get(attribute)
        if not wanted or own.names is None or (attribute == "y" and len(wanted) == 1):
            continue
        found = own.names.get(attribute, [])
        are_numbered = any(all(map(str.isdecimal, names)) for names in (wanted, found))
        is_same = [name.casefold() for name in wanted] == [name.casefold() for name in found]
        if not is_same and not (len(found) == len(wanted) and (are_numbered or attribute == "edge_weight")):
            raise ValueError(
                f"The model was trained with the columns {wanted} as `{attribute}`{f' of {key}' if key else ''}, but "
                f"this graph has {found or 'none'}. Convert it with `{_FLAGS[attribute]}` naming those, in that order."
            )


def check_conversion(graph: AnyGraph, schema: Schema) -> None:
    """Refuse a store whose edges or times were converted otherwise than those that the model was trained on."""
    for key, own in of_graph(graph).items():
        if problem := _other_conversion(schema.get(key, TypeSchema()), own):
            raise ValueError(f"In the type {key!r}: {problem}" if key else problem)
    for key, edges in edge_sets(graph).items():
        reverse = key and (key[2], f"rev_{key[1]}", key[0])
        if isinstance(edges, StoredGraph) and reverse in schema and reverse not in edge_sets(graph):
            raise ValueError(
                f"The model was trained with the edge type {reverse}, which this graph lacks. Convert it with "
                "`--undirected`."
            )


def _other_conversion(trained: TypeSchema, own: TypeSchema) -> str | None:
    if trained.reciprocity is not None and own.reciprocity is not None:
        if trained.reciprocity == 1 and own.reciprocity < (1 if trained.has_added_reverses else _MOSTLY):
            return (
                f"The model was trained on undirected edges, but about {1 - own.reciprocity:.0%} of this graph's have "
                "no reverse. Convert it with `--undirected`."
            )
        if own.has_added_reverses and trained.reciprocity < _MOSTLY:
            return (
                "The model was trained on directed edges, but this graph's were given reverses. Convert it without "
                "`--undirected`."
            )
    shorter, longer = sorted((trained.time_unit or "", own.time_unit or ""), key=len)
    if not longer.startswith(shorter):  # Of plain numbers, only some tell their unit.
        return (
            f"The model was trained on times in {trained.time_unit}, but this graph's are {own.time_unit}. Convert it "
            "from times in training's unit, and with the `--time-format` of training."
        )
    if trained.names is None or own.names is None:
        return None
    if "edge_weight" in own.names and "edge_weight" not in trained.names:
        return (
            f"The model was trained without `edge_weight`, but this graph has {own.names['edge_weight']} as that. "
            "Convert it without `--weight-column`."
        )
    wanted, found = trained.names.get("ends", []), own.names.get("ends", [])
    if wanted != found and wanted == found[::-1] and own.reciprocity != 1:
        return (
            f"The model was trained on edges from {wanted[0]!r} to {wanted[1]!r}, but this graph's lead the other way. "
            f"Convert it with `--source-column {wanted[0]} --target-column {wanted[1]}`."
        )
    return None


def check_split(graph: AnyGraph, schema: Schema, split: str) -> None:
    """A split that the conversion drew or picked anew holds out nodes that the model was trained on."""
    for key, nodes in node_sets(graph).items():
        if not isinstance(nodes, StoredGraph) or nodes.conversion.split is None or nodes.has_replaced(split):
            continue
        trained, own = schema.get(key, TypeSchema()), _of_type(key, nodes)
        if trained.split is not None and (trained.split, trained.ids) != (own.split, own.ids):
            flag = "--random-split" if nodes.conversion.split == "random" else "--split"
            raise ValueError(
                f"`{flag}` gave this graph another split than the model was trained on, so its {split} nodes may have "
                f"been training nodes. Convert the same nodes with the same flags, keep the split in a column, or pass "
                f"nodes that the model never saw as `input_{split}_nodes`."
            )


def check_nodes(graph: AnyGraph, schema: Schema, module: nn.Module) -> None:
    """An embedding for each node is of no use where the nodes are numbered otherwise."""
    tables = {layer.num_embeddings for layer in module.modules() if isinstance(layer, nn.Embedding)}
    total = sum(trained.num_nodes for key, trained in schema.items() if not isinstance(key, tuple))
    for key, own in of_graph(graph).items():
        trained = schema.get(key, TypeSchema())
        if trained.ids and own.ids and own.ids != trained.ids and tables & {trained.num_nodes, total}:
            raise ValueError(
                f"The model has an embedding for each of the {trained.num_nodes:,} {key or 'node'} ids that it was "
                f"trained on, but this graph has {own.num_nodes:,} other ones, or has them in another order. Fit it on "
                "this graph, or convert with the same table of nodes."
            )
