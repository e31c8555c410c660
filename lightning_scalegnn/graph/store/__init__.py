"""A graph on disk, which ranks map rather than load. `docs/store.md` describes the format."""

from lightning_scalegnn.graph.store.format import is_store
from lightning_scalegnn.graph.store.reader import Store
from lightning_scalegnn.graph.store.verification import verify
