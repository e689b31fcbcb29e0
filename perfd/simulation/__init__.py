"""Simulates a cluster with scripted faults. Its ranks use the real client and daemon."""
