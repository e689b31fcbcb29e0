"""Holds what a snapshot updates: processes, attempts, runs and their counters."""
