"""Says which readings are absent because the installed pynvml module is old.

Several PyPI packages install that module. `pynvml` 11 hides the one from nvidia-ml-py, and
`nvidia-ml-py3` overwrites it.

nvidia-ml-py before 12.570 and `pynvml` 11.5 lack the temperature margin. `pynvml` 11.0 to 11.4 also
lack GPM and reserved memory. `nvidia-ml-py3` lacks everything in `_NEEDED_FOR`.
"""

import pynvml

BINDING_FIX = (
    "Run `pip uninstall pynvml nvidia-ml-py3`, and then "
    "`pip install --upgrade --force-reinstall nvidia-ml-py`."
)

# Names that some released binding lacks, each with what cannot be read without it.
_NEEDED_FOR = {
    "nvmlDeviceGetTotalEnergyConsumption": "the energy counter",
    "nvmlDeviceGetFieldValues": "memory temperature, time throttled, NVLink traffic",
    "nvmlDeviceGetRemappedRows": "remapped rows",
    "nvmlDeviceGetVirtualizationMode": "vGPU mode",
    "nvmlDeviceGetMigMode": "MIG slices",
    "nvmlMemory_v2": "reserved memory (it is counted as used)",
    "nvmlGpmMetricsGet": "GPM's activity ratios",
    "nvmlDeviceGetMarginTemperature": "the temperature margin",
}


def binding_problem() -> str | None:
    """Return a sentence that lists the readings that this binding cannot give, if there are any."""
    lost = [reading for name, reading in _NEEDED_FOR.items() if not hasattr(pynvml, name)]
    if not lost:
        return None
    return f"The pynvml module at {pynvml.__file__} is too old to read: {', '.join(lost)}."
