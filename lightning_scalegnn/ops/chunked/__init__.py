"""The engine that runs a function on one chunk after another, and runs it again in backward. Nothing communicates."""
