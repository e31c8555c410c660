"""The product and attention under `memory_budget`: a chunk of targets stays, and its sources pass by in pieces."""
