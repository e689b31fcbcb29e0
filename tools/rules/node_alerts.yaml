<% set of_gpu = "GPU {{ $labels.gpu }} on {{ $labels.instance }}" %>
<% set its_run = "{{ with $labels.run }} (run {{ . }}){{ end }}" %>
<% macro node_problem(alert) %>max without (problem) (instance_problem:perfd_node:info{problem="@{alert}"})<% endmacro %>
<% macro gpu_problem(alert) %>max without (problem) (instance_gpu_run:perfd_gpu:info{problem="@{alert}"})<% endmacro %>
- alert: PerfdDaemonDown
  expr: |
    @{node_problem("PerfdDaemonDown")}
  for: 2m
  labels:
    severity: warning
    fault: node
  annotations:
    summary: "perfd on {{ $labels.instance }} does not answer"
    description: >-
      Either the node or its daemon is down. If a run has stopped too, PerfdRunStopped also fires.
      Check the node first, and then the daemon's log.

- alert: PerfdNvmlStuck
  expr: |
    @{node_problem("PerfdNvmlStuck")}
  for: 2m
  labels:
    severity: warning
  annotations:
    summary: "NVML on {{ $labels.instance }} is stuck or failing"
    description: >-
      The daemon gets no GPU readings. Its /healthz shows the cause. Try nvidia-smi, and look for
      Xid errors in the kernel log.

- alert: PerfdNoGpus
  expr: |
    @{node_problem("PerfdNoGpus")}
  for: 3m
  labels:
    severity: warning
  annotations:
    summary: "{{ $labels.instance }} has GPUs, but perfd sees none"
    description: >-
      No alert can fire for these GPUs. The daemon's /healthz shows the cause. Check the driver, and
      give the daemon's container access to the GPUs.

# A refused trainer keeps trying. A few refusals, such as from a port scan, do not alert.
# A snapshot that passes a limit on its own size counts as invalid.
- alert: PerfdRefusals
  expr: |
    max without (result, limit) (
      label_replace(
        rate(perfd_snapshots_total{result=~"denied|invalid"}[2m]), "reason", "$1", "result", "(.+)"
      )
      or label_replace(
        rate(perfd_refusals_total{limit=~"runs|ranks|memory|connections|buffers"}[2m]),
        "reason", "$1", "limit", "(.+)"
      )
    ) > 0
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "perfd on {{ $labels.instance }} refuses requests: {{ $labels.reason }}"
    description: >-
      {{ if eq $labels.reason "denied" }}A trainer has no token or a wrong one, or is outside
      --allow-from.{{ else if eq $labels.reason "invalid" }}A trainer sends snapshots that are not
      valid.{{ else }}The daemon has reached this limit.{{ end }} A refused trainer keeps training,
      but perfd has no data on it. The trainer's log has the details.

- alert: PerfdGpuLost
  expr: |
    @{gpu_problem("PerfdGpuLost")}
  for: 1m
  labels:
    severity: critical
  annotations:
    summary: "@{of_gpu} is lost@{its_run}"
    description: >-
      The GPU no longer answers the driver. Drain the node, and look for Xid errors in the kernel
      log.

- alert: PerfdGpuThermalThrottling
  expr: |
    @{gpu_problem("PerfdGpuThermalThrottling")}
  for: 3m
  labels:
    severity: warning
  annotations:
    summary: "@{of_gpu} is slowed by heat@{its_run}"
    description: >-
      All ranks of the run wait for this GPU. Check the GPU's cooling, or move the run off this
      node.

- alert: PerfdGpuXid
  expr: |
    @{gpu_problem("PerfdGpuXid")}
  labels:
    severity: critical
  annotations:
    summary: "@{of_gpu} had Xid {{ $labels.xid }}@{its_run}"
    description: >-
      This Xid code means a hardware fault. Drain the node, and read its kernel log.

- alert: PerfdGpuEccErrors
  expr: |
    @{gpu_problem("PerfdGpuEccErrors")}
  labels:
    severity: critical
  annotations:
    summary: "@{of_gpu} has uncorrectable memory errors@{its_run}"
    description: >-
      The GPU's results since the error may be wrong. Go back to an earlier checkpoint, and reset
      the GPU.

- alert: PerfdGpuRemapPending
  expr: |
    @{gpu_problem("PerfdGpuRemapPending")}
  labels:
    severity: warning
  annotations:
    summary: "@{of_gpu} needs a reset@{its_run}"
    description: >-
      A reset replaces a bad part of the GPU's memory. Drain the node, stop perfd, and reset the
      GPU.

- alert: PerfdGpuRemapFailed
  expr: |
    @{gpu_problem("PerfdGpuRemapFailed")}
  labels:
    severity: critical
  annotations:
    summary: "@{of_gpu} could not remap a bad memory row@{its_run}"
    description: >-
      The GPU's memory cannot be repaired. Take the GPU out of service.

<% set critical = "PerfdGpuLost|PerfdGpuXid|PerfdGpuEccErrors|PerfdGpuRemapFailed" %>
# One broken GPU raises several of the alerts above, at different times. This alert fires while
# any of them does. It also keeps firing while the run that the GPU stopped is down.
- alert: PerfdGpuFaulty
  expr: |
    group without (alertname, alertstate, severity, xid, kind) (@{firing(critical)})
    or on (instance, gpu) (
      @{earlier("PerfdGpuFaulty")}
      and on (instance, gpu) (
        ALERTS{alertname=~"@{critical}|PerfdGpuRemapPending"}
        or ALERTS{alertname="PerfdRunStopped", fault="gpu"}
      )
    )
  labels:
    severity: critical
  annotations:
    summary: "@{of_gpu} has a hardware fault@{its_run}"
    description: >-
      {{ range printf "instance_gpu_problem:perfd_gpu:info{instance=%q,gpu=%q}" $labels.instance $labels.gpu | query }}{{
      if eq .Labels.problem "PerfdGpuLost" }}The GPU no longer answers the driver. {{
      else if eq .Labels.problem "PerfdGpuXid" }}The GPU had Xid {{ .Labels.xid }}. {{
      else if eq .Labels.problem "PerfdGpuEccErrors" }}The GPU has uncorrectable memory errors, so its results may be wrong. {{
      else if eq .Labels.problem "PerfdGpuRemapFailed" }}The GPU's memory cannot be repaired. {{ end }}{{ end }}Drain
      the node. If the run on this GPU has stopped, restart the job on other GPUs.
