"""Random torch and PyG programs on sharded batches, compared with plain torch."""
