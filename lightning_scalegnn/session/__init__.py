"""What a run needs, whichever loop drives it."""
