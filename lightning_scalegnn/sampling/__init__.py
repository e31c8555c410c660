"""Which nodes and edges each step gets, and each rank's share of them. Nothing here communicates."""
