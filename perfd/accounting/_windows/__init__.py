"""Keeps series over time, each in bounded memory."""
