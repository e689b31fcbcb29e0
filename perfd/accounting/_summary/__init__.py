"""Builds the views that are shown. Nothing here changes a run."""
