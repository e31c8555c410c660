"""Users' files as streams of nodes and edges, from which a store is written."""
