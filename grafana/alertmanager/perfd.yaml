# Alertmanager configuration for perfd: one fault sends one notification. docs/alerts.md explains it.
# It sends nothing until you give the receiver a place to send to.
receivers:
  - name: on-call
    # slack_configs:
    #   - api_url_file: /etc/alertmanager/slack-url
    #     title: "{{ (index .Alerts 0).Annotations.summary }}"
    #     text: |-
    #       {{ range .Alerts }}{{ .Annotations.summary }}. {{ .Annotations.description }}
    #       <{{ .Annotations.dashboard_url }}|Dashboard> <{{ .Annotations.runbook_url }}|Runbook>
    #       {{ end }}

route:
  receiver: on-call
  group_by: [alertname] # for a fault outside any run, such as a bad driver on many nodes
  group_wait: 1m # the alerts of one fault start up to two evaluations apart
  group_interval: 1m
  repeat_interval: 4h
  routes:
    # A node that is down, together with the runs that it has stopped.
    - matchers: [fault = node]
      group_by: [fault]
    # These wait longer for the alert that explains them. If none comes, they are still sent.
    - matchers: ['alertname =~ "PerfdRunStalled|PerfdRunDown|PerfdRankHung|PerfdBottleneck"']
      group_by: [run]
      group_wait: 3m
    - matchers: [run != ""]
      group_by: [run]

inhibit_rules:
  # PerfdRunStopped lasts through a stall, a failure and what follows from them.
  - source_matchers: [alertname = PerfdRunStopped]
    target_matchers:
      - alertname =~ "PerfdRunStalled|PerfdRunDown|PerfdRunSilent|PerfdRankHung|PerfdRanksMissing|PerfdMfuDrop|PerfdSlowdown|PerfdBottleneck"
    equal: [run]

  # PerfdGpuFaulty stands for each sign of one broken GPU, and for the run that it has stopped.
  - source_matchers: [alertname = PerfdGpuFaulty]
    target_matchers:
      - alertname =~ "PerfdGpuLost|PerfdGpuXid|PerfdGpuEccErrors|PerfdGpuRemapPending|PerfdGpuRemapFailed"
    equal: [instance, gpu]
  - source_matchers: [alertname = PerfdGpuFaulty]
    target_matchers: [alertname = PerfdRunStopped, fault = gpu]
    equal: [run, instance, gpu]

  # A throttled GPU is a slow device, and a slow rank makes its whole run slow.
  - source_matchers: ['alertname =~ "PerfdGpuThermalThrottling|PerfdRankThrottled"', gpu != ""]
    target_matchers: [alertname = PerfdSlowDevice]
    equal: [instance, gpu]
  - source_matchers:
      - alertname =~ "PerfdGpuThermalThrottling|PerfdRankThrottled|PerfdSlowDevice|PerfdSlowHost|PerfdSlowInput|PerfdImbalance"
    target_matchers: ['alertname =~ "PerfdMfuDrop|PerfdSlowdown|PerfdBottleneck"']
    equal: [run]
  - source_matchers: ['alertname =~ "PerfdMfuDrop|PerfdSlowdown"']
    target_matchers: [alertname = PerfdBottleneck]
    equal: [run]

  # Without its daemon, a node's ranks are missing. Without NVML, its GPUs are.
  - source_matchers: [alertname = PerfdDaemonDown]
    target_matchers: [alertname = PerfdRanksMissing]
    equal: [instance]
  - source_matchers: [alertname = PerfdNvmlStuck]
    target_matchers: [alertname = PerfdNoGpus]
    equal: [instance]
