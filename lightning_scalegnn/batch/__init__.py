"""Turns a rank's share of a sample into the `Data` or `HeteroData` that the module sees."""
