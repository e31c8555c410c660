"""Checkpoints whose tables no rank can hold: a folder with Lightning's dictionary, and the tables beside it.

The tables are in `torch.distributed.checkpoint`'s format, with their rows in slot order, so any rank's are one run.
"""

import copy
import os
import warnings
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, Self, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from lightning_scalegnn.comm import Group, checkpoint_folder
from lightning_scalegnn.comm.checkpoint import (
    AtomicCheckpointIO,
    Checkpoint,
    check_place_of_file,
    local_path,
    on_rank_zero,
)
from lightning_scalegnn.comm.checkpoint_folder import KEY, MAIN
from lightning_scalegnn.embedding.rows import TableLayout, gathered
from lightning_scalegnn.embedding.stored import StoredRows, read_index
from lightning_scalegnn.graph.store.format import dtype_name
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.utils import atomic
from lightning_scalegnn.utils.paths import is_real_folder, is_within

VERSION = 1
_MARK = "scalegnn_table"
_CHUNK_BYTES = 64 << 20  # A reader holds one chunk at a time.


def sharded_bytes(checkpoint: Checkpoint) -> int:
    sizes: list[int] = []
    _replaced(checkpoint, _is_table, lambda table: sizes.append(table.nbytes))
    return sum(sizes)


def on_rank_zero_whole(checkpoint: Checkpoint) -> Checkpoint:
    """The plain module's checkpoint, on rank 0. Collective."""
    return _replaced(checkpoint, _is_table, lambda table: gathered(table.to_local(), table.rows, everywhere=False))


def save(checkpoint: Checkpoint, path: str | Path, everyone: Group, finish: Callable[[Checkpoint], Checkpoint]) -> None:
    """Collective. The folder is whole at every moment: its main file is replaced last, and names its tables."""
    if "://" in str(path):
        raise ValueError(f"A sharded checkpoint needs a folder that all ranks reach, which {path} is not.")
    target, name = Path(path), everyone.broadcast_object(checkpoint_folder.new_tables_name())
    runs: dict[str, _Run] = {}

    def mark(table: ShardedTensor) -> dict[str, object]:
        key, rows = f"table_{len(runs)}", cast(TableLayout, table.rows)
        runs[key] = _Run(rows.executor.stored(table.to_local()), rows.own.start, rows.length)
        return {_MARK: key, "shape": list(table.shape), "dtype": dtype_name(table.dtype)}

    main = finish(_replaced(checkpoint, _is_table, mark)) | {KEY: {"version": VERSION, "folder": name}}
    with ExitStack() as stack:
        workspaces: list[atomic.Workspace] = []  # Only rank 0 has one.

        def start() -> None:
            _check_place(target)
            workspaces.append(stack.enter_context(atomic.Workspace(target)))
            (workspaces[0].new / name).mkdir(parents=True)

        on_rank_zero(start, path, everyone)
        staging = everyone.broadcast_object(workspaces[0].new.relative_to(target.parent) if workspaces else Path())
        _write_tables(runs, target.parent / staging / name, path, everyone)
        on_rank_zero(lambda: _publish(main, name, workspaces[0]), path, everyone)


def _check_place(target: Path) -> None:
    """Other files may lie beside an earlier checkpoint, since they stay."""
    if target.is_dir() and not checkpoint_folder.has_own_main(target) and (others := checkpoint_folder.foreign(target)):
        raise FileExistsError(f"{target} is a folder that holds no checkpoint, but {others[0]}. Name a new folder.")


def _write_tables(runs: dict[str, "_Run"], folder: Path, path: str | Path, everyone: Group) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(runs, checkpoint_id=folder, process_group=everyone.handle, no_dist=everyone.size == 1)
    except dcp.CheckpointException as error:  # All ranks get it.
        reason = next(iter(error.failures.values()))[0]
        raise OSError(f"Could not write the checkpoint {path} ({reason}). An earlier one there is unchanged.") from None


def _publish(main: Checkpoint, tables: str, workspace: atomic.Workspace) -> None:
    new, target = workspace.new, workspace.target
    _require_all_rows(new / tables)
    AtomicCheckpointIO().save_checkpoint(main, new / MAIN)
    _check_place(target)
    if not is_real_folder(target):  # A link is replaced like a file, so the checkpoint that it leads to stays.
        workspace.replace_target()
        return
    atomic.publish(new / tables, target / tables)
    atomic.publish(new / MAIN, target / MAIN)
    checkpoint_folder.remove_tables(target, keep=tables)


def _require_all_rows(tables: Path) -> None:
    """Before an earlier checkpoint is replaced. On a disk of each host's own, every rank's write succeeds."""
    try:
        read_index(tables)
    except OSError as error:
        raise OSError(
            "rank 0 does not find the rows that the other ranks wrote. Save to a file system that all hosts share, or "
            "pass `sharded_checkpoints=False`"
        ) from error


def is_sharded(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path, MAIN).is_file()


def opened(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    """From the main file's contents to a checkpoint with `StoredRows` for the tables."""
    if not isinstance(checkpoint, dict) or KEY not in checkpoint:
        raise ValueError(f"{path} is not a sharded checkpoint: its {MAIN} names no tables. Pass that file's own path.")
    entry = checkpoint.pop(KEY)
    if entry["version"] > VERSION:
        raise ValueError(
            f"{path} has sharded tables of format {entry['version']}, but this lightning-scalegnn reads up to "
            f"{VERSION}. Upgrade the package."
        )
    if not checkpoint_folder.TABLES.fullmatch(str(entry["folder"])):
        raise ValueError(
            f"{path} says that its tables are in {entry['folder']!r}, which is no folder of a checkpoint's own. Use "
            "another checkpoint."
        )
    tensors = read_index(Path(path, entry["folder"]))

    def stored(mark: dict[str, Any]) -> StoredRows:
        rows = tensors.get(mark[_MARK])
        if rows is None or (list(rows.shape), dtype_name(rows.dtype)) != (mark["shape"], mark["dtype"]):
            raise OSError(f"The tables in {path} are not those that its {MAIN} names. Copy the whole checkpoint again.")
        return rows

    return _replaced(checkpoint, lambda value: isinstance(value, dict) and _MARK in value, stored)


def opened_for_run(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> dict[str, Any]:
    """As `opened`, but what callbacks and hooks saved is read now: they expect tensors."""
    entries = opened(checkpoint, path).items()
    return {key: value if key in ("state_dict", "optimizer_states") else read_whole(value) for key, value in entries}


def read_whole(value: Any) -> Any:
    """`value`, with a tensor for each `StoredRows` in it."""
    return _replaced(value, lambda item: isinstance(item, StoredRows), StoredRows.whole)


def export_checkpoint(folder: str | os.PathLike[str], out: str | os.PathLike[str], weights_only: bool = False) -> None:
    """Write a sharded checkpoint as the plain module's. This process needs the memory for all of it.

    Args:
        weights_only: Leave out the optimizers' state, which is usually the larger part.
    """
    if not is_sharded(folder):
        raise ValueError(f"{folder} is not a sharded checkpoint, which is a folder with a file {MAIN}.")
    if not zipfile.is_zipfile(Path(folder, MAIN)):
        raise ValueError(f"{Path(folder, MAIN)} is damaged, or no checkpoint. Export an earlier checkpoint.")
    if target := local_path(os.fspath(out)):
        _check_export(Path(folder), target)
    checkpoint = opened(torch.load(Path(folder, MAIN), "cpu", weights_only=True), folder)
    if weights_only:
        checkpoint.pop("optimizer_states", None)
        checkpoint.pop("lr_schedulers", None)
    AtomicCheckpointIO().save_checkpoint(read_whole(checkpoint), os.fspath(out))


def _check_export(folder: Path, out: Path) -> None:
    """Before the tables are read, which may take minutes."""
    if any(is_within(file, out) for file in (folder, folder / MAIN, *folder.glob("tables-*/*"))):
        raise ValueError(f"Writing {out} would destroy the checkpoint {folder}, which is being read. Name a new file.")
    check_place_of_file(out)


def _is_table(value: object) -> bool:
    if not isinstance(value, ShardedTensor):
        return False
    return isinstance(value.rows, TableLayout) and value.row_dim == 0 and value.rows.grid.shape.data == 1


def _replaced(value: Any, matches: Callable[[object], bool], convert: Callable[[Any], object]) -> Any:
    """Within dicts and lists, which are copied only where something in them changes."""
    if matches(value):
        return convert(value)
    if not isinstance(value, dict | list):
        return value
    changed = value
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (new := _replaced(item, matches, convert)) is not item:
            changed = copy.copy(value) if changed is value else changed
            changed[key] = new
    return changed


def _chunk_rows(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return max(1, _CHUNK_BYTES // max(1, torch.Size(shape[1:]).numel() * dtype.itemsize))


class _Run(Tensor):
    """Consecutive rows of a matrix, with the methods by which `torch.distributed.checkpoint` knows a shard."""

    chunks: dict[int, Tensor]  # by first row

    @staticmethod
    def __new__(cls, local: Tensor, start: int, length: int) -> Self:
        self = cls._make_wrapper_subclass(cls, (length, *local.shape[1:]), dtype=local.dtype, device=local.device)
        step = _chunk_rows(local.shape, local.dtype)
        self.chunks = {start + first: local[first : first + step] for first in range(0, len(local), step)}
        return self

    @classmethod
    def __torch_dispatch__(cls, func: object, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        raise TypeError(f"`{func}` was called on a description of rows.")

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        zeros = [0] * (self.ndim - 1)
        return [ChunkStorageMetadata(torch.Size([first, *zeros]), rows.shape) for first, rows in self.chunks.items()]

    def __create_write_items__(self, name: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(dtype=self.dtype)
        writes = [TensorWriteData(chunk, properties, self.shape) for chunk in self.__create_chunk_list__()]
        return [WriteItem(MetadataIndex(name, w.chunk.offsets), WriteItemType.SHARD, tensor_data=w) for w in writes]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self.chunks[index.offset[0]]
