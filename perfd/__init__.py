"""perfd: how much of your GPUs' peak does training work."""

from perfd import client
from perfd._version import __version__

__all__ = ["__version__", "client"]
