"""A graph at rest: in memory or in a store, with or without types, and who owns which node."""
