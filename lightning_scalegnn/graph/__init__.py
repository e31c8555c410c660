"""Graphs at rest, who owns which node, the sampler, and a rank's adjacency block."""
