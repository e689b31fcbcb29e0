"""The hardware: peak tables, NVML and its poller."""
