"""Writes predictions from every rank, so that no rank needs all of them."""

import os
import re
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import lightning.pytorch
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytorch_lightning
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import NodeStorage

from lightning_scalegnn import schema
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.comm import even_bounds
from lightning_scalegnn.graph import Graph, NodeKey, node_sets, slots_of
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.strategy.packages import Trainer
from lightning_scalegnn.tensor import Layout, ShardedTensor, share
from lightning_scalegnn.utils import atomic
from lightning_scalegnn.utils.paths import is_real_folder

_PARTS = re.compile(r"part-\d{5,}\.parquet")
_MARK = b"scalegnn.predictions"  # in each part's metadata
_GROUP_BYTES = 64 << 20


class _Rows(NamedTuple):
    """This rank's rows of a step's result."""

    columns: dict[str, Tensor]
    nodes: Tensor | None  # their `n_id`, if they are nodes
    numbers: Tensor  # otherwise their positions in the result


class ShardedPredictionWriter(  # type: ignore[misc]
    lightning.pytorch.callbacks.BasePredictionWriter, pytorch_lightning.callbacks.BasePredictionWriter
):
    """Writes what `predict_step` returns as Parquet, one file for each rank. `trainer.predict` then returns `None`.

    Args:
        output_dir: A folder that all ranks reach. It appears, or replaces earlier predictions, once all have finished.
    """

    def __init__(self, output_dir: str | Path) -> None:
        super().__init__("batch")
        self.output_dir = Path(output_dir).expanduser().resolve()
        self._files: dict[NodeKey, pq.ParquetWriter] = {}
        self._workspace: atomic.Workspace | None = None  # on rank 0, while the ranks write
        self._check_folder(opens_all=False)

    def on_predict_start(self, trainer: Trainer, pl_module: object) -> None:
        if not needs_whole_predictions(trainer):
            trainer.predict_loop._return_predictions = False
            # The rows carry their ids, so this writer has no use for the indices that Lightning looks for.
            warnings.filterwarnings("ignore", "Couldn't infer the batch indices")
        self._on_rank_zero(trainer, self._start)
        new = self._workspace.new.relative_to(self.output_dir.parent) if self._workspace else Path()
        self._unfinished: Path = self.output_dir.parent / trainer.strategy.broadcast(new)

    def _start(self) -> None:
        self._workspace = atomic.Workspace(self.output_dir)
        self._workspace.new.mkdir()

    def write_on_batch_end(
        self, trainer: Any, pl_module: Any, prediction: Any, _: Any, batch: Any, batch_idx: int, dataloader_idx: int
    ) -> None:
        loaders = trainer.predict_dataloaders
        loader = loaders[dataloader_idx] if isinstance(loaders, list | tuple) else loaders
        whole = loader.source.graph if isinstance(loader, Loader) else None
        # Under another strategy, ranks with a loader of the user's own each have a batch of their own.
        is_common = (whole is not None and not loader.is_drop_in) or hasattr(trainer.strategy, "data_parallel")
        rank, ranks = (trainer.global_rank, trainer.strategy.world_size) if is_common else (0, 1)
        for node_type, result in _by_node_type(prediction, batch).items():
            if not (columns := dict(_columns("prediction", result))):
                continue
            rows = _own_rows(columns, batch if node_type is None else batch[node_type], rank, ranks)
            graph = node_sets(whole).get(node_type) if whole else None
            if graph is not None and "n_id" in graph.attributes:
                graph = None  # The batch's `n_id` is then the user's own numbering, which names no rows of the graph.
            where = {"dataloader": dataloader_idx} if isinstance(loaders, list | tuple) and len(loaders) > 1 else {}
            if rows.nodes is None or graph is None:
                where["batch"] = batch_idx
            trained = (schema.of_module(pl_module) or {}).get(node_type, schema.TypeSchema())
            names = trained.class_names or (graph.class_names if graph else None)
            row_bytes = sum(column[:1].nbytes for column in rows.columns.values())
            for run in torch.arange(len(rows.numbers)).split(max(_GROUP_BYTES // max(row_bytes, 1), 1)):
                self._write(node_type, _table(rows, run, graph, where, names), trainer.global_rank)

    def _write(self, node_type: NodeKey, table: pa.Table, rank: int) -> None:
        if node_type not in self._files:
            folder = self._unfinished / quote(node_type or "", safe="").replace(".", "%2E")
            folder.mkdir(exist_ok=True)
            path = folder / f"part-{rank:05d}.parquet"
            self._files[node_type] = pq.ParquetWriter(path, table.schema.with_metadata({_MARK: b"1"}))
        self._files[node_type].write_table(table)

    def on_predict_end(self, trainer: Trainer, pl_module: object) -> None:
        self._close()
        trainer.strategy.barrier()
        self._on_rank_zero(trainer, self._publish)
        if trainer.is_global_zero:
            print(f"Wrote the predictions to {self.output_dir}.")

    def _publish(self) -> None:
        assert self._workspace is not None
        self._workspace.replace_target()
        self._leave_workspace()

    def on_exception(self, trainer: Trainer, pl_module: object, exception: BaseException) -> None:
        while self._files:
            with suppress(OSError):  # On a full disk, closing fails too.
                self._close()
        self._leave_workspace()

    def _leave_workspace(self) -> None:
        workspace, self._workspace = self._workspace, None
        if workspace is not None:
            workspace.close()

    def _close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _check_folder(self, opens_all: bool) -> None:
        folder = self.output_dir
        if os.path.ismount(folder):
            raise ValueError(f"{folder} is a mount point, which predictions cannot replace. Name a folder inside it.")
        if folder.exists() and (other := _first_foreign(folder, opens_all)):
            raise ValueError(
                f"{folder} holds something other than predictions: {other}. Name a new or an empty folder."
            )
        if not os.access(next(parent for parent in folder.parents if parent.exists()), os.W_OK):
            raise ValueError(f"{folder} cannot be written. Name a folder in one that you may write to.")

    def _on_rank_zero(self, trainer: Trainer, action: Callable[[], None]) -> None:
        """Check the folder again, and act on it. The other ranks wait for that, and fail with it."""
        failure = None
        if trainer.is_global_zero:
            try:
                self._check_folder(opens_all=True)
                action()
            except (OSError, ValueError) as error:
                failure = error
        if failure := trainer.strategy.broadcast(failure):
            raise failure


def needs_whole_predictions(trainer: Any) -> bool:
    """Unless the only prediction writers are sharded ones."""
    bases = lightning.pytorch.callbacks.BasePredictionWriter, pytorch_lightning.callbacks.BasePredictionWriter
    writers = [callback for callback in trainer.callbacks if isinstance(callback, bases)]
    return not writers or not all(isinstance(writer, ShardedPredictionWriter) for writer in writers)


def _first_foreign(folder: Path, opens_all: bool) -> Path | None:
    """Other programs name their parts alike. Where every rank asks, only the first and the last part are opened."""
    try:
        parts = []
        for entry in sorted(folder.iterdir()):
            inside = sorted(entry.iterdir()) if is_real_folder(entry) else []
            parts += inside or [entry]
    except OSError:
        return folder
    for part in parts:
        is_opened = opens_all or part in (parts[0], parts[-1])
        if not _PARTS.fullmatch(part.name) or (is_opened and not _is_marked(part)):
            return part
    return None


def _is_marked(part: Path) -> bool:
    try:
        return part.is_file() and _MARK in (pq.read_schema(part).metadata or ())
    except (OSError, pa.ArrowInvalid):
        return False


def _by_node_type(prediction: object, batch: object) -> Mapping[NodeKey, object]:
    """On a typed graph: a dict with node types for keys, or rows that belong to one type's nodes."""
    if not isinstance(batch, HeteroData):
        return {None: prediction}
    if isinstance(prediction, Mapping) and prediction.keys() <= set(batch.node_types):
        return prediction
    rows = next((column.rows for _, column in _columns("", prediction) if isinstance(column, ShardedTensor)), None)
    while rows is not None and rows.taken_from is not None:
        rows = rows.taken_from.layout
    owners = (name for name, store in batch.node_items() if rows and getattr(store.get("n_id"), "rows", None) is rows)
    return {next(owners, None): prediction}


def _columns(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """A dict's keys name its columns, and a tuple's items are numbered."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    elif isinstance(value, Data):
        value = value.to_dict()
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _columns(str(key) if name == "prediction" else f"{name}_{key}", item)
    elif isinstance(value, tuple | list) and not all(isinstance(item, int | float) for item in value):
        for index, item in enumerate(value):
            yield from _columns(f"{name}_{index}", item)
    elif isinstance(value, Tensor | int | float | tuple | list):
        yield name, value if isinstance(value, Tensor) else torch.tensor(value)
    elif value is not None:
        raise TypeError(
            f"`predict_step` returned a {type(value).__name__} as `{name}`, but ShardedPredictionWriter writes "
            "tensors, or dicts and tuples of them."
        )


def _own_rows(columns: dict[str, Tensor], batch: object, rank: int, ranks: int) -> _Rows:
    """Collective. A scalar is repeated on each row."""
    columns = {name: c.movedim(dim, 0) if (dim := getattr(c, "row_dim", 0)) else c for name, c in columns.items()}
    lengths = {name: len(column) for name, column in columns.items() if column.ndim}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"`predict_step` returned tensors of the lengths {lengths}, but a table needs one length.")
    length = next(iter(lengths.values()), 1)
    columns = {name: column if column.ndim else column.expand(length) for name, column in columns.items()}
    n_id = batch.get("n_id") if isinstance(batch, Data | NodeStorage) else None
    n_id = n_id if isinstance(n_id, Tensor) and n_id.ndim == 1 else None
    row_ids = n_id if n_id is not None and len(n_id) == length else None
    sharded = [column for column in (*columns.values(), row_ids) if isinstance(column, ShardedTensor)]
    if not sharded:
        numbers = torch.arange(*even_bounds(length, ranks)[rank : rank + 2])
        nodes = None if row_ids is None else row_ids.cpu()[numbers]
        return _Rows({name: column.cpu()[numbers] for name, column in columns.items()}, nodes, numbers)
    layout = sharded[0].rows
    local = {name: share(column, layout, 0).cpu() for name, column in columns.items()}
    nodes = _nodes_of(layout, n_id) if isinstance(n_id, ShardedTensor) else None
    return _Rows(local, nodes, layout.positions().cpu() if nodes is None else nodes)


def _nodes_of(layout: Layout, n_id: ShardedTensor) -> Tensor | None:
    if isinstance(layout, NodeLayout):
        return n_id.to_local().cpu() if n_id.rows is layout else None
    if layout.taken_from is None or (nodes := _nodes_of(layout.taken_from.layout, n_id)) is None:
        return None
    return nodes[layout.taken_from.indices.cpu()]


def _table(rows: _Rows, run: Tensor, graph: Graph | None, where: dict[str, int], names: list[str] | None) -> pa.Table:
    """`names` are the classes of the module's outputs."""
    table: dict[str, object] = {name: np.full(len(run), value) for name, value in where.items()}
    if rows.nodes is None:
        table["row"] = rows.numbers[run].numpy()
    elif graph is None:
        table["id"] = rows.nodes[run].numpy()
    else:
        slots = slots_of(rows.nodes[run], graph.num_nodes)
        table["id"] = graph.original_ids(slots)
        if graph.tensor("y") is not None:
            table["label"] = _labels(graph.take("y", graph.node_rows(slots)), graph.class_names)
    for name, column in rows.columns.items():
        values = column[run].detach()
        table[name := _unused(name, table)] = _array(values)
        if names and (classes := _classes(values, len(names))) is not None:
            table[_unused(f"{name}_label", {*table, *rows.columns})] = _labels(classes, names)
    return pa.table(table)


def _unused(name: str, taken: Container[str]) -> str:
    return _unused(f"prediction_{name}", taken) if name in taken else name


def _classes(values: Tensor, count: int) -> Tensor | None:
    """The classes that a column names or scores. That depends on its type alone, so all parts have one schema."""
    if values.is_floating_point():
        return values.argmax(1).masked_fill(values.isnan().any(1), -1) if values.shape[1:] == (count,) else None
    return values if values.shape[1:] in ((), (1,)) and values.dtype != torch.bool else None


def _labels(y: Tensor, names: list[str] | None) -> pa.Array:
    """Null where a node has none."""
    y = y.squeeze(1) if y.shape[1:] == (1,) else y
    if y.ndim > 1 or y.dtype == torch.bool:
        return _array(y)
    if y.is_floating_point():
        return pa.array(y.double().numpy(), from_pandas=True)
    classes = pa.array(y.numpy(), mask=((y < 0) | (y >= len(names)) if names else y < 0).numpy())
    return pa.array(names).take(classes) if names else classes


def _array(values: Tensor) -> pa.Array:
    """Further dims become nested lists."""
    values = values.float() if values.dtype in (torch.bfloat16, torch.float16) else values
    array = pa.array(values.reshape(-1).numpy())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
