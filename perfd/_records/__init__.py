"""Stored runs: how a record is made, kept and read, and what reports and comparisons show.

Only `schema` and `reading` need a package outside the standard library. So `perfd run` can write
records after `pip install --no-deps`.
"""

from typing import Any

Json = dict[str, Any]
