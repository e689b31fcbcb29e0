# Alertmanager configuration for perfd: one fault sends one notification. docs/alerts.md explains it.
# It sends nothing until you add a destination, such as Slack, to the receiver `on-call`.
#
# To merge it into your own configuration:
# 1. Add `receivers` and `inhibit_rules` to yours.
# 2. Make this whole `route` the first entry of your `routes`.
# 3. Give that entry `matchers: ['alertname =~ "Perfd.+"']`.
#
# These faults still send two notifications:
# - A trainer that a daemon refuses raises PerfdRefusals and PerfdRanksMissing.
# - A stuck driver that makes a run hang raises PerfdNvmlStuck and PerfdRunStopped.
receivers:
  - name: on-call
    # slack_configs:
    #   - api_url_file: /etc/alertmanager/slack-url
    #     title: "{{ range .Alerts }}{{ .Annotations.summary }}. {{ end }}"
    #     text: |-
    #       {{ range .Alerts }}{{ .Annotations.description }}
    #       <{{ .Annotations.dashboard_url }}|Dashboard> <{{ .Annotations.runbook_url }}|Runbook>
    #       {{ end }}
  - name: nobody

route:
  receiver: on-call
  group_by: [alertname] # for a fault outside any run, such as a bad driver on many nodes
  # The alerts of one fault start up to two evaluations apart. These times are not multiples of the
  # rules' 30 s, so that a notification does not go out in the middle of an evaluation.
  group_wait: 65s
  group_interval: 67s
  repeat_interval: 4h
  routes:
    # PerfdRunStopped or PerfdGpuFaulty always follows these alerts, so they send nothing themselves.
    - matchers:
        - alertname =~ "PerfdRunStalled|PerfdRunDown|PerfdRankHung|PerfdGpuLost|PerfdGpuXid|PerfdGpuEccErrors|PerfdGpuRemapFailed"
      receiver: nobody

    # Put the routes to your teams here.

    # Only a team's route gets these.
    - matchers: [severity = info]
      receiver: nobody
    # Nodes that are down, together with the runs that they have stopped. They share one group, so
    # that a network outage sends no flood. For an incident for each node, group by [instance].
    - matchers: [fault = node]
      group_by: [fault]
    - matchers: [run != ""]
      group_by: [run]

inhibit_rules:
  # PerfdRunStopped replaces the alerts for a stall, a failure and their effects.
  - source_matchers: [alertname = PerfdRunStopped]
    target_matchers:
      - alertname =~ "PerfdRunStalled|PerfdRunDown|PerfdRunSilent|PerfdRankHung|PerfdRanksMissing|PerfdMfuDrop|PerfdSlowdown|PerfdBottleneck"
    equal: [run]

  # PerfdGpuFaulty replaces the other alerts for a broken GPU, and for the run that the GPU stopped.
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
    equal: [run, instance, gpu]
  - source_matchers:
      - alertname =~ "PerfdGpuThermalThrottling|PerfdRankThrottled|PerfdSlowDevice|PerfdSlowHost|PerfdSlowInput|PerfdImbalance|PerfdSlowPipelineStage"
    target_matchers: ['alertname =~ "PerfdMfuDrop|PerfdSlowdown|PerfdBottleneck"']
    equal: [run]
  - source_matchers: ['alertname =~ "PerfdMfuDrop|PerfdSlowdown"']
    target_matchers: [alertname = PerfdBottleneck]
    equal: [run]

  # If a daemon is down, its ranks are missing too. If NVML is stuck, the GPUs are missing too.
  - source_matchers: [alertname = PerfdDaemonDown]
    target_matchers: [alertname = PerfdRanksMissing]
    equal: [instance]
  - source_matchers: [alertname = PerfdNvmlStuck]
    target_matchers: [alertname = PerfdNoGpus]
    equal: [instance]
