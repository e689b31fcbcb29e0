"""Collects the evidence of a hang or a crash. None of this runs while a run is healthy."""
