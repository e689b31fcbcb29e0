"""Finds out where the client runs: its rank, its run's name, its process and its device."""
