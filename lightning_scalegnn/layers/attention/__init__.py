"""PyG's attention layers on shards: over a node's edges, and linear attention over all nodes."""
