"""The image's health check: does the daemon answer where it was told to listen?"""

import argparse
import os
import sys
from pathlib import Path

from perfd.client._transport import Connection, DaemonError
from perfd.protocol import HEALTH_PATH
from perfd.server.settings import read_settings

# The container's command, which `docker run --init` repeats in its own.
command = Path("/proc/1/cmdline").read_text(errors="replace").split("\0")
parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--listen")
parser.add_argument("--tls-cert")
flags, _ = parser.parse_known_args(word for word in command if word != "--")
settings = read_settings(vars(flags), os.environ)
url = f"{settings.scheme}://{settings.listen.local}"
try:
    Connection(url, None, timeout_seconds=5, is_own_daemon=True).request(HEALTH_PATH)
except DaemonError as error:
    sys.exit(f"no daemon answers at {url} ({error})")
