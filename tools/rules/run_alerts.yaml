<% set with_owner = "* on (run) group_right () run:perfd_owner:info" %>
<% set with_usual_labels = "* on (run) group_left (%s) run:perfd_owner:info" % owner_labels %>
<% set its_place = " ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }})" %>
<% set lost = "instance_run:perfd_lost:timestamp_seconds" %>
<% macro ranks_with(kind) %>group without (kind) (run_rank_kind:perfd_located:info{kind="@{kind}"})
    @{with_usual_labels}<% endmacro %>
# The second half finds a run whose series ended while it was active, as when its only node dies.
# The rule then waits five more minutes, in case the daemon is only restarting. It does not wait if
# the run had stalled. A daemon that is cancelled with its job may show that for only one scrape,
# which can fall between two evaluations.
- record: run:perfd_down:code
  expr: |
    last_over_time(run:perfd_decisive_state:code[1h]) <= @{code.silent}
    or (
      last_over_time(run:perfd_state:code[1h]) > @{code.silent} <= @{code.running}
      unless run:perfd_state:code
      unless (
        last_over_time(run:perfd_state:code[5m]) unless on (run) (
          last_over_time(run:perfd_state:code[5m]) == @{code.stalled}
          and on (run) last_over_time(@{firing("PerfdRunStalled")}[6m])
        )
      )
      unless on (run) (
        last_over_time(perfd_run_state{state="cancelled"}[1h]) == 1
        and ignoring (state) last_over_time(perfd_run_start_time_seconds[1h])
          >= on (run) group_left () max by (run) (last_over_time(perfd_run_start_time_seconds[1h])) - 60
      )
    )

# If only one node calls pause(), the other nodes show as stalled until the next step ends.
# The same happens while one node prepares the data.
# The last part keeps this alert firing until PerfdRunDown fires.
- alert: PerfdRunStalled
  expr: |
    (
      run:perfd_state:code == @{code.stalled}
      unless on (run) (
        perfd_run_state{state="running"} == 1
        and ignoring (state) max_over_time(perfd_run_state{state="paused"}[30m]) == 1
      )
      unless on (run) (
        perfd_run_state{state="starting"} == 1
        and on (run, instance) max_over_time(perfd_stage_items_per_second[30m]) > 0
      )
      or run:perfd_down:code and on (run) @{firing("PerfdRunStalled")}
      unless on (run) @{firing("PerfdRunDown")}
    ) @{with_owner}
  for: 2m
  labels:
    severity: critical
  annotations:
    summary: "Run {{ $labels.run }} has stopped stepping"
    description: >-
      The run's processes are alive and hold their GPUs, but they report no steps. Run `perfd
      stacks` to see where each rank is.

- alert: PerfdRunDown
  expr: |
    run:perfd_down:code @{with_owner}
  for: 1m
  labels:
    severity: critical
  annotations:
    summary: "Run {{ $labels.run }} has {{ if eq $value @{code.failed}.0 }}failed{{ else }}gone silent{{ end }}"
    description: >-
      A process failed, some ranks died before the others, or a node is lost. This alert clears when
      the run makes steps again under the same name, or an hour after the run's last data.

- alert: PerfdRunSilent
  expr: |
    (
      run:perfd_silent_together:info
      and min by (run) (perfd_local_snapshot_age_seconds) < 300
      unless on (run) ALERTS{alertname="PerfdRunDown"}
    ) @{with_owner}
  for: 1m
  labels:
    severity: warning
  annotations:
    summary: "All ranks of run {{ $labels.run }} have stopped together"
    description: >-
      The job was cancelled or killed. If nobody cancelled it, read its log. This alert clears five
      minutes after the run stopped. If you start a job with `perfd run`, cancelling it raises no
      alert.

# A quick restart hides the failure between two scrapes. The start time also moves, by
# seconds, as ranks come and go.
- alert: PerfdRunRestarting
  expr: |
    (
      group by (run) (
        changes(perfd_run_start_time_seconds[15m]) >= 3
        and delta(perfd_run_start_time_seconds[15m]) > 60
        and perfd_local_ended_devices == 0
      )
    ) @{with_owner}
  labels:
    severity: warning
  annotations:
    summary: "Run {{ $labels.run }} keeps restarting"
    description: >-
      The run has restarted at least three times in 15 minutes. Read the log of an attempt that
      failed.

# Ranks that have ended normally are not missing, even if they expire during a last checkpoint.
# If the cause is a daemon that is down, `instance` names it.
- alert: PerfdRanksMissing
  expr: |
    (
      run:perfd_coverage:ratio < 1
      and (run:perfd_state:code >= @{code.paused} <= @{code.running})
      unless run:perfd_whole:info
      unless (
        run:perfd_state:code == @{code.paused}
        and on (run) max_over_time(perfd_local_ended_devices[1h]) > 0
      )
    ) @{with_owner}
    * on (run) group_left (instance) (
      topk by (run) (1, group by (run, instance) (
        (ALERTS{alertname="PerfdRanksMissing", instance!=""} or on (run) @{lost})
        and on (instance) ALERTS{alertname="PerfdDaemonDown"}
      ))
      or on (run) group by (run) (run:perfd_owner:info)
    )
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "Only {{ $value | humanizePercentage }} of run {{ $labels.run }} reports to perfd"
    description: >-
      The run's figures are estimated from the ranks that report. A node or its daemon may be down,
      or Prometheus may not scrape it. A daemon may refuse the trainer. Or only some ranks may call
      report().

- alert: PerfdDuplicateRun
  expr: |
    (
      group by (run) (
        (perfd_run_finding{kind="duplicate_rank"} and ignoring (kind, rank) perfd_local_devices > 0)
        or run:perfd_coverage:ratio > 1
      )
    ) @{with_owner}
  for: 2m
  labels:
    severity: warning
  annotations:
    summary: "Two jobs report as run {{ $labels.run }}"
    description: >-
      perfd shows no rates for this run, because they would be wrong. Give each job its own
      PERFD_RUN, or end the processes that an earlier attempt left behind. This alert also fires if
      Prometheus scrapes a daemon twice.

# This takes the best MFU of ten minutes in which the run was mostly running. So a checkpoint or a
# hang does not count. A usual MFU above 1 was a wrong count, so a fall from there raises no alert.
- alert: PerfdMfuDrop
  expr: |
    (
      max_over_time(run:perfd_mfu:ratio[10m])
        / (quantile_over_time(0.75, run:perfd_mfu:ratio[6h] offset 10m) > 0 <= @{implausible_mfu.threshold}) < 0.8
      and quantile_over_time(0.5, run:perfd_state:code[10m]) == @{code.running}
      and run:perfd_mfu:ratio
    ) @{with_owner}
  for: 2m
  labels:
    severity: warning
  annotations:
    summary: "Run {{ $labels.run }} is at {{ $value | humanizePercentage }} of its usual MFU"
    description: >-
      The run has been slower than usual for ten minutes. Look for a hot or slow GPU, a slow data
      loader, or a change in the batches.

# This alert fires together with the alert for the stall, and says which rank to look at.
- alert: PerfdRankHung
  expr: |
    @{ranks_with("hung_rank")}
    and on (run) @{firing("PerfdRunStalled|PerfdRunDown")}
    and on (run, rank) run_rank_kind:perfd_finding:info{rank!=""}
  labels:
    severity: warning
  annotations:
    summary: "Rank {{ $labels.rank }} holds up run {{ $labels.run }}@{its_place}"
    description: >-
      This rank stopped first, or it no longer reports. Run `perfd stacks` to see where it is, and
      read its node's kernel log.

- alert: PerfdSlowDevice
  expr: |
    @{ranks_with("slow_device")}
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} computes slower than its peers@{its_place}"
    description: >-
      This rank takes more time for each FLOP, and the other ranks wait for it. Check its GPU's
      clocks and power limit, or replace its node.

- alert: PerfdSlowHost
  expr: |
    @{ranks_with("slow_host")}
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "The host of rank {{ $labels.rank }} holds up run {{ $labels.run }}@{its_place}"
    description: >-
      This rank spends more time than its peers in garbage collection, the optimizer or its own
      code. Look at its phases, and at its node's CPUs.

# A daemon that has all stages also finds one without FLOPs, but gives no label for the stage.
- alert: PerfdSlowPipelineStage
  expr: |
    (
      group by (run, pipeline_stage) (run_stage:perfd_slow_pipeline_stage:ratio)
      or on (run) group by (run) (run_rank_kind:perfd_finding:info{kind="slow_pipeline_stage"})
    ) @{with_usual_labels}
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "{{ with $labels.pipeline_stage }}Stage {{ . }}{{ else }}A stage{{ end }} holds up the pipeline of run {{ $labels.run }}"
    description: >-
      This stage works longer in each step than the other stages, and they wait for it. Give it
      fewer layers. If the stages have equal work, check the clocks of this stage's GPUs.

# A bottleneck is a chance to save money. It is not an outage. Of the owner's labels, it has only the
# standard ones.
- alert: PerfdBottleneck
  expr: |
    run_cause:perfd_bottleneck:ratio @{with_usual_labels}
  for: 10m
  labels:
    severity: info
  annotations:
    summary: "Run {{ $labels.run }} spends {{ $value | humanizePercentage }} of its step time on {{ $labels.cause }}"
    description: >-
      Run `perfd top` to see the usual fix, and what the MFU would be without this cause.

- alert: PerfdSlowInput
  expr: |
    @{ranks_with("slow_input")}
  for: 10m
  labels:
    severity: warning
  annotations:
    summary: "{{ with $labels.rank }}Rank {{ . }} of run{{ else }}Run{{ end }} {{ $labels.run }} waits for data{{ if $labels.rank }}@{its_place}{{ end }}"
    description: >-
      Waiting for data takes @{slow_input.share} of the time or more. Check the data loader's
      workers, the shard and the storage.

- alert: PerfdImbalance
  expr: |
    @{ranks_with("imbalance")}
  for: 10m
  labels:
    severity: warning
  annotations:
    summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} is given more work than its peers@{its_place}"
    description: >-
      The other ranks wait for this rank at every step. Shuffle across shards, or balance the
      batches by length.

# Heat has an alert of its own.
- alert: PerfdRankThrottled
  expr: |
    @{ranks_with("throttled")}
    unless on (instance, gpu) ALERTS{alertname="PerfdGpuThermalThrottling"}
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "The GPU of rank {{ $labels.rank }} of run {{ $labels.run }} is throttled@{its_place}"
    description: >-
      The hardware has lowered this GPU's clocks. Check the GPU's power supply, or move the run off
      this node.

# This alert finds what PerfdMfuDrop misses: a smaller or slower fall, or a run without an MFU.
- alert: PerfdSlowdown
  expr: |
    (
      group by (run) (run_rank_kind:perfd_finding:info{kind="slowdown"})
      unless on (run) ALERTS{alertname="PerfdMfuDrop"}
    ) @{with_owner}
  for: 11m
  labels:
    severity: warning
  annotations:
    summary: "Run {{ $labels.run }} is slower than it was"
    description: >-
      The run's throughput is clearly lower than before. Pauses are not counted. Look at the run's
      other findings, and at its memory use.

- alert: PerfdStageSlowdown
  expr: |
    @{ranks_with("stage_slowdown")}
  for: 3m
  labels:
    severity: warning
  annotations:
    summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} prepares its data more slowly than before@{its_place}"
    description: >-
      A stage such as tokenizing runs at @{stage_slowdown.rest} its earlier rate or less. Look at
      this rank's memory use.

- alert: PerfdUnknownPeak
  expr: |
    (
      group by (run) (
        perfd_run_finding{kind="unknown_peak"} and ignoring (kind, rank) perfd_local_devices > 0
      )
    ) @{with_owner}
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "Run {{ $labels.run }} has a device whose peak is unknown"
    description: >-
      The daemon cannot compute MFU without the device's peak FLOP/s. Add the device and precision
      to the daemon's --peaks file, or set PERFD_PEAK_TFLOPS in the trainer.

- alert: PerfdImplausibleMfu
  expr: |
    (
      group by (run) (
        perfd_run_finding{kind="implausible_mfu"} and ignoring (kind, rank) perfd_local_devices > 0
      )
    ) @{with_owner}
  for: 5m
  labels:
    severity: warning
  annotations:
    summary: "Run {{ $labels.run }} reports more FLOP/s than its peak"
    description: >-
      Either the run's FLOP counts or its peak FLOP/s are wrong. Check cumulative, shared_by, scope,
      devices and precision in the trainer.

# The runs that have stopped, with their state, or 0 if they have no series. A node that is down
# confirms the trouble, so its run need not wait for its own alert. The last part bridges the time
# until PerfdRunDown fires, if such a node comes back without the run.
- record: run:perfd_stopped:code
  expr: |
    (run:perfd_state:code or 0 * group by (run) (run:perfd_owner:info))
    and on (run) (
      @{firing("PerfdRunStalled|PerfdRunDown")}
      or @{lost} and on (instance) @{firing("PerfdDaemonDown")}
      unless on (run) run:perfd_state:code >= @{code.paused} != @{code.stalled}
      unless on (run) last_over_time(run:perfd_state:code[30m]) >= @{code.exited}
      or ALERTS{alertname="PerfdRunStopped"} and on (run) (
        last_over_time(run:perfd_state:code[10m]) <= @{code.running} unless run:perfd_state:code
        or run:perfd_down:code
      )
    )

- record: run:perfd_scraped:timestamp_seconds
  expr: |
    max by (run) (timestamp(perfd_local_devices))

<% set at_fault = 'run_rank_kind:perfd_located:info{kind=~"hung_rank|failed_rank", rank!=""}' %>
<% set ranks = "group by (run, rank, host, instance, gpu, uuid) (%s)" % at_fault %>
<% set nodes = "group by (run, host, instance) (%s)" % at_fault %>
# The likely cause of each stop: the first node that went down at that time, a GPU that has just
# broken, or ranks that are all on one node. If all daemons of a job left Prometheus together, no node
# is to blame. With a central daemon, a dead node shows as silent ranks whose GPUs' daemon is down.
- record: run:perfd_culprit:info
  expr: |
    label_replace(
      1 + 0 * bottomk by (run) (1,
        (
          @{lost} and on (instance) up == 0
          or @{lost} < on (run) group_left () max_over_time(run:perfd_scraped:timestamp_seconds[30m]) - 35
        )
        unless @{lost} + 150 < on (run) group_left ()
          max_over_time(timestamp(run:perfd_state:code == @{code.running})[30m:30s])
      )
      or on (run) topk by (run) (1, group by (run, instance) (
        @{at_fault} and on (instance) up == 0
        and on (run) run:perfd_coverage:ratio < 1
      )),
      "fault", "node", "", ""
    )
    or on (run) label_replace(
      topk by (run) (1, group by (run, instance, gpu, uuid) (
        ALERTS{alertname="PerfdGpuFaulty", run!=""}
        unless ALERTS{alertname="PerfdGpuFaulty"} offset 10m
      )),
      "fault", "gpu", "", ""
    )
    or on (run) label_replace(
      @{ranks}
      and on (run) count by (run) (@{ranks}) == 1
      or on (run) @{nodes}
      and on (run) count by (run) (@{nodes}) == 1,
      "fault", "rank", "", ""
    )

# A new attempt stopped just after its start. The GPU that stopped an earlier attempt may not be
# the cause.
- record: run:perfd_stopped_again:info
  expr: |
    group by (run) (
      perfd_run_state{state=~"failed|silent|stalled"} == 1
      and ignoring (state) max_over_time(perfd_run_state{state="starting"}[90s]) == 1
    )

# One fault can make a run stall, then fail, then lose its series. This alert lasts through all of
# that, with the labels that it began with. If a node has just stopped answering, it waits for
# PerfdDaemonDown, so that both are in one notification.
- alert: PerfdRunStopped
  expr: |
    run:perfd_stopped:code * on (run) group_right () (
      topk by (run) (1,
        @{earlier("PerfdRunStopped")} unless on (run) (
          ALERTS{alertname="PerfdRunStopped", fault="gpu"} and on (run) run:perfd_stopped_again:info
        )
      )
      or on (run) run:perfd_owner:info * on (run) group_left (fault, rank, host, instance, gpu, uuid) (
        run:perfd_culprit:info or on (run) group by (run) (run:perfd_owner:info)
      )
      unless on (run) (
        run:perfd_culprit:info{fault="node"}
        and on (instance) ALERTS{alertname="PerfdDaemonDown", alertstate="pending"}
      )
    )
  labels:
    severity: critical
  annotations:
    summary: >-
      Run {{ $labels.run }} {{ if eq $value @{code.failed}.0 }}has failed{{ else if eq $value @{code.stalled}.0 }}hangs{{
      else if eq $value 0.0 }}no longer reports{{ else }}has stopped{{ end }}{{
      if eq $labels.fault "node" }}: node {{ $labels.instance }} stopped answering{{
      else if eq $labels.fault "gpu" }}: GPU {{ $labels.gpu }} on {{ $labels.instance }} has a hardware fault{{
      else if $labels.rank }}: look at rank {{ $labels.rank }}@{its_place}{{
      else if $labels.fault }}: look at its ranks on {{ or $labels.host $labels.instance }}{{ end }}
    description: >-
      {{ if eq $labels.fault "node" }}Check whether the node is down, or only its daemon. If the node
      is down, restart the job without it.{{ else if eq $labels.fault "gpu" }}Drain the node, and
      restart the job on other GPUs.{{ else }}{{ if not $labels.rank }}{{
      range printf `topk(5, @{at_fault[:-1]}, run=%q})` $labels.run | query | sortByLabel "rank" }}Rank {{ .Labels.rank }}
      on {{ or .Labels.host .Labels.instance }} is a suspect. {{ end }}{{ end }}Run `perfd stacks` to see
      which rank stopped first. Read its log, and then restart the job.{{ end }}
