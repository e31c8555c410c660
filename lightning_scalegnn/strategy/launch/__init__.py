"""Starts the ranks, connects them, and ends or restarts them after a fault."""
