"""Embedding tables whose rows are split across all ranks."""
