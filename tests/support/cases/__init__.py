"""Cases that run against plain PyG in several settings: on grids, under a budget and on the simulated device."""
