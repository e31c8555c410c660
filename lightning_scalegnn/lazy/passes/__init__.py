"""Functions from graph to graph. `plan.py` applies them in their order."""
