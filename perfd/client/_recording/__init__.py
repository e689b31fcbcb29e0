"""Turns the trainer's calls into snapshots. It has no thread and uses no network."""
