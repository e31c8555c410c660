"""The grid of ranks, its collectives with their adjoints, and gradient reduction."""
