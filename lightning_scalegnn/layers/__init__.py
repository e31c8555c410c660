"""How PyG layers run on shards."""

from lightning_scalegnn.layers import sparse  # The import adds the rules for sparse products.
