"""Writes a store, in bounded memory."""

from lightning_scalegnn.io.writer.store import write_store
