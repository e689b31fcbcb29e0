"""Build libnvidia-ml.so.1: python build.py OUT_DIR [DIR_WITH_NVML_H]

Every function that the installed pynvml names and fakenvml.c leaves out
becomes a weak stub returning NVML_ERROR_NOT_SUPPORTED.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

out = Path(sys.argv[1])
out.mkdir(parents=True, exist_ok=True)
source = Path(importlib.util.find_spec("pynvml").origin).read_text()
names = sorted(set(re.findall(r"""_nvmlGetFunctionPointer\(\s*["'](\w+)["']""", source)))
if not names:
    sys.exit("no NVML function names found: install nvidia-ml-py")
stubs = out / "stubs.c"
stubs.write_text("".join(f"__attribute__((weak)) int {n}(void) {{ return 3; }}\n" for n in names))
header = ["-DUSE_NVML_H", "-isystem", sys.argv[2]] if len(sys.argv) > 2 else []
subprocess.run(
    [
        "gcc",
        "-std=c11",
        "-O1",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        "-pthread",
        *header,
        "-Wl,-soname,libnvidia-ml.so.1",
        "-o",
        out / "libnvidia-ml.so.1",
        Path(__file__).with_name("fakenvml.c"),
        stubs,
    ],
    check=True,
)
print(f"{out}/libnvidia-ml.so.1: {len(names)} of pynvml's functions")
