# What the alerts about nodes look for. The label `problem` is the alert's name.
# - A daemon counts under a job of any name, if it has answered as perfd within the last hour.
# - A machine that never had a driver is not stuck.
- record: instance_problem:perfd_node:info
  expr: |
    label_replace(
      up{job=~".*perfd.*"} == 0
      or (up == 0 and ignoring (version) last_over_time(perfd_build_info[1h])),
      "problem", "PerfdDaemonDown", "", ""
    )
    or label_replace(
      perfd_nvml_up == 0
      and (perfd_nvml_poll_age_seconds > 60 or max_over_time(perfd_nvml_up[6h]) == 1),
      "problem", "PerfdNvmlStuck", "", ""
    )
    or label_replace(
      perfd_expected_gpus > 0 unless ignoring (gpu, uuid) perfd_gpu_up,
      "problem", "PerfdNoGpus", "", ""
    )

# What the alerts about GPUs look for.
# - A GPU is also lost if the driver no longer counts it. One that was replaced leaves no index unused.
# - The flags for heat come and go while a GPU sits at its limit.
# - The rule uses the time of an Xid, because increase() misses the first event of a new counter.
# - The count of ECC errors goes back to 0 when the GPU is reset.
- record: instance_gpu_problem:perfd_gpu:info
  expr: |
    label_replace(
      perfd_gpu_up == 0
      or (
        (last_over_time(perfd_gpu_up{uuid!=""}[1h]) unless on (uuid) perfd_gpu_up)
        unless ignoring (uuid) perfd_gpu_up
        and ignoring (gpu, uuid) perfd_nvml_up == 1
      ),
      "problem", "PerfdGpuLost", "", ""
    )
    or label_replace(
      max without (reason) (
        avg_over_time(perfd_gpu_throttled{reason=~"sw_thermal|hw_thermal"}[5m])
      ) > @{throttled.threshold},
      "problem", "PerfdGpuThermalThrottling", "", ""
    )
    or label_replace(
      time() - perfd_gpu_xid_last_seen_timestamp_seconds{kind="hardware"} < 900,
      "problem", "PerfdGpuXid", "", ""
    )
    or label_replace(
      perfd_gpu_ecc_errors_total{kind="uncorrected"} > 0, "problem", "PerfdGpuEccErrors", "", ""
    )
    or label_replace(
      perfd_gpu_remap_pending == 1 or perfd_gpu_page_retirement_pending == 1,
      "problem", "PerfdGpuRemapPending", "", ""
    )
    or label_replace(perfd_gpu_remap_failed == 1, "problem", "PerfdGpuRemapFailed", "", "")

# The runs that are on a GPU with a problem, or were there just now. The value is their start.
- record: run_uuid:perfd_gpu_user:timestamp_seconds
  expr: |
    max by (run, uuid) (
      (last_over_time(perfd_local_gpu_info[90s]) and on (uuid) instance_gpu_problem:perfd_gpu:info)
      * ignoring (uuid) group_left () last_over_time(perfd_run_start_time_seconds[90s])
    )

# A problem keeps the first run that it hit. Otherwise each new job would make a new alert.
# A later sign of the same fault also names that run, if no other run is on the GPU.
- record: instance_gpu_run:perfd_gpu:info
  expr: |
    instance_gpu_problem:perfd_gpu:info * on (uuid, problem) group_left (run, @{owner_labels})
      topk by (uuid, problem) (1, label_replace(
        ALERTS{alertname=~"PerfdGpu.+", run!=""}, "problem", "$1", "alertname", "(.+)"
      ))
    or on (uuid, problem) instance_gpu_problem:perfd_gpu:info
      * on (uuid) group_left (run, @{owner_labels}) (
        group by (run, uuid) (bottomk by (uuid) (1, run_uuid:perfd_gpu_user:timestamp_seconds))
        * on (run) group_left (@{owner_labels}) run:perfd_owner:info
        or on (uuid) topk by (uuid) (1, ALERTS{alertname="PerfdGpuFaulty", run!=""})
      )
    or on (uuid, problem) instance_gpu_problem:perfd_gpu:info
