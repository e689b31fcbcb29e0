"""Prints the rules."""

from tools.rules import render

print(render(), end="")
