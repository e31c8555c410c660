"""Attention on shards: over a node's edges on the 3D grid, and linear attention over all nodes."""
