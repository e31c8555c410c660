"""What a module's inputs and outputs stand for. It travels with the module and its checkpoints to later graphs."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_scalegnn.graph import AnyGraph, Graph, StoreKey, TypedGraph, node_sets, stores
from lightning_scalegnn.graph.columns import Columns
from lightning_scalegnn.graph.stored import StoredGraph

KEY, VERSION = "scalegnn_schema", 1
_FLAGS = {"y": "--label-columns", "edge_attr": "--edge-feature-columns", "edge_weight": "--weight-column"}
_ATTRIBUTE = "_scalegnn_schema"  # of a module


class TypeSchema(NamedTuple):
    """Of one type, of nodes or of edges.

    Attributes:
        ids: A checksum of the ids in the user's files, in their order.
        names: The tables' columns that make up other attributes than `x` and `categories`.
    """

    columns: Columns | None = None
    class_names: list[str] | None = None
    num_nodes: int = 0
    ids: list[int] | None = None
    names: dict[str, list[str]] | None = None


Schema: TypeAlias = dict[StoreKey, TypeSchema]


def of_graph(graph: AnyGraph) -> Schema:
    return {key: _of_type(own) for key, own in stores(graph).items()}


def _of_type(own: Graph) -> TypeSchema:
    if not isinstance(own, StoredGraph):
        return TypeSchema(num_nodes=own.num_nodes)
    return TypeSchema(
        own.columns, own.class_names, own.num_nodes, own.store.ids_checksum, own.store.manifest.get("names")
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
    """A checkpoint's entry, unless the graph has no names at all."""
    if not schema or not any(own.columns or own.class_names or own.ids for own in schema.values()):
        return {}
    types = [
        own._asdict() | {"type": key, "columns": own.columns and own.columns.as_plain()} for key, own in schema.items()
    ]
    return {KEY: {"version": VERSION, "types": types}}


def loaded(state: Mapping[str, Any]) -> Schema | None:
    if (entry := state.get(KEY)) is None:
        return {None: TypeSchema(class_names=state["class_names"])} if state.get("class_names") else None
    if entry["version"] > VERSION:
        raise ValueError(
            f"The checkpoint describes its columns in format {entry['version']}, but this lightning-scalegnn reads up "
            f"to {VERSION}. Upgrade the package."
        )
    schema: Schema = {}
    for own in entry["types"]:
        columns = Columns.of_plain(own["columns"])
        schema[own["type"]] = TypeSchema(columns, own["class_names"], own["num_nodes"], own["ids"], own["names"])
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
