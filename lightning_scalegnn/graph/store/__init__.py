"""A graph on disk, which ranks map rather than load. `docs/store.md` describes the format."""

from lightning_scalegnn.graph.store.format import is_store
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.store.verification import verify
from lightning_scalegnn.graph.store.writer import write_store

__all__ = ["Store", "is_store", "verify", "write_store"]
