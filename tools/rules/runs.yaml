# The size of the newest attempt that has a live rank, or else of the newest.
- record: run:perfd_world:devices
  expr: |
    max by (run) (
      perfd_run_world_devices and (
        topk by (run) (1, perfd_run_start_time_seconds and perfd_local_devices > 0)
        or on (run) topk by (run) (1, perfd_run_start_time_seconds)
      )
    )

# The share of the run's devices that report. Above 1, two jobs use the same run name,
# or a daemon is scraped twice.
- record: run:perfd_coverage:ratio
  expr: |
    sum by (run) (perfd_local_devices) / run:perfd_world:devices

# Each daemon has the MFU of its own ranks, so its weight is their peak.
- record: run:perfd_mfu:ratio
  expr: |
    sum by (run) (perfd_run_mfu_ratio * perfd_local_peak_flops_per_second)
      / sum by (run) (perfd_local_peak_flops_per_second and perfd_run_mfu_ratio)
    unless run:perfd_coverage:ratio > 1

# Each daemon scales its ranks up to the whole run, so its weight is their devices.
- record: run:perfd_tokens:per_second
  expr: |
    sum by (run) (perfd_run_tokens_per_second * perfd_local_devices)
      / (sum by (run) (perfd_local_devices and perfd_run_tokens_per_second) > 0)
    unless run:perfd_coverage:ratio > 1

# A run is whole while each of its devices reports to a daemon that sees no failure or stall.
- record: run:perfd_whole:info
  expr: |
    group by (run) (
      sum by (run) (
        (perfd_local_devices + perfd_local_ended_devices or perfd_local_devices)
        unless ignoring (state) perfd_run_state{state=~"failed|silent|stalled"} == 1
      ) >= run:perfd_world:devices
    )

# A daemon whose failure or stall belongs to an earlier attempt. The run is whole on other daemons,
# where it started later.
- record: instance_run:perfd_abandoned:info
  expr: |
    group without (state) (perfd_run_state{state=~"failed|silent|stalled"} == 1)
    and (
      perfd_run_start_time_seconds < on (run) group_left () max by (run) (
        perfd_run_start_time_seconds
        unless ignoring (state) perfd_run_state{state=~"failed|silent|stalled"} == 1
      )
    )
    and on (run) run:perfd_whole:info

# The state as a number, worst first. Running comes last here only because that is quicker.
- record: instance_run:perfd_state:code
  expr: |
    min without (state) (
<% for state in states_running_last %>
      @{"or " * (not loop.first)}@{code[state]} * (perfd_run_state{state="@{state}"} == 1)
<% endfor %>
    )

- record: run:perfd_state:code
  expr: |
    min by (run) (instance_run:perfd_state:code unless instance_run:perfd_abandoned:info)

# Without `perfd run`, this is what a cancel looks like: all ranks of a healthy run went silent
# within 15 s, and no daemon vanished with live ranks. A later attempt that is starting on
# other nodes does not count. Times are on Prometheus's clock, because the nodes' may differ.
- record: run:perfd_silent_together:info
  expr: |
    group by (run) (
      max by (run) (
        timestamp(perfd_local_snapshot_age_seconds) - perfd_local_snapshot_age_seconds
        unless (
          perfd_run_start_time_seconds > on (run) group_left () 60 + max by (run) (
            perfd_run_start_time_seconds and ignoring (state) perfd_run_state{state="silent"} == 1
          )
          and ignoring (state) perfd_run_state{state="starting"} == 1
        )
      ) - min by (run) (
        timestamp(perfd_local_overdue_seconds) - perfd_local_overdue_seconds
        and ignoring (state) perfd_run_state{state="silent"} == 1
      ) <= 15
    )
    and run:perfd_state:code == @{code.silent}
    unless on (run) (last_over_time(perfd_local_devices[5m]) > 0 unless perfd_local_devices)
    unless on (run) last_over_time(ALERTS{alertname="PerfdRunStalled", alertstate="firing"}[2m])

# The state, but only when it shows whether the run is alive. After a failed rank has expired, the
# ranks that stalled or exited after it must not count as a recovery. A new start must not either.
- record: run:perfd_decisive_state:code
  expr: |
    (run:perfd_state:code <= @{code.silent} unless run:perfd_silent_together:info)
    or run:perfd_state:code == @{code.running}
    or (run:perfd_state:code >= @{code.exited} and run:perfd_whole:info)

# If only one node calls pause(), the other nodes see a stall or a long step. So this rule takes
# the largest pause share of any daemon, and the smallest stall share. The other shares are means,
# weighted by peak FLOP/s.
- record: run_use:perfd_peak_used:ratio
  expr: |
    max by (run, use) (
      perfd_run_peak_share_ratio{use=~"eval|checkpoint|other"}
      and ignoring (use) perfd_local_devices > 0
    )
    or min by (run, use) (
      perfd_run_peak_share_ratio{use="stalled"} and ignoring (use) perfd_local_devices > 0
    )
    or sum by (run, use) (
      perfd_run_peak_share_ratio{use=~"model|padding|recompute|data"}
      * ignoring (use) group_left () perfd_local_peak_flops_per_second
    ) / on (run) group_left () sum by (run) (
      perfd_local_peak_flops_per_second and ignoring (use) perfd_run_peak_share_ratio
    )

- record: run_use:perfd_peak_share:ratio
  expr: |
    (
      run_use:perfd_peak_used:ratio
        / on (run) group_left () clamp_min(sum by (run) (run_use:perfd_peak_used:ratio), 1)
      or label_replace(
        clamp_min(1 - sum by (run) (run_use:perfd_peak_used:ratio), 0), "use", "unused", "", ""
      )
    ) unless on (run) run:perfd_coverage:ratio > 1

# To a daemon, a wait for a slower rank on another node looks like communication. So communication
# is the smallest share that any daemon reports. Waiting is what remains after the other causes.
- record: run_cause:perfd_unused_known:ratio
  expr: |
    min by (run, cause) (
      perfd_run_unused_ratio{cause="communication"} and ignoring (cause) perfd_local_devices > 0
    )
    or sum by (run, cause) (
      perfd_run_unused_ratio{cause!~"communication|waiting"}
      * ignoring (cause) group_left () perfd_local_peak_flops_per_second
    ) / on (run) group_left () sum by (run) (
      perfd_local_peak_flops_per_second and ignoring (cause) perfd_run_unused_ratio
    )

- record: run_cause:perfd_unused:ratio
  expr: |
    (
      run_cause:perfd_unused_known:ratio
      or label_replace(
        clamp_min(
          1 - sum by (run) (run_use:perfd_peak_used:ratio)
          - sum by (run) (run_cause:perfd_unused_known:ratio), 0
        ) and on (run) perfd_run_unused_ratio{cause="waiting"},
        "cause", "waiting", "", ""
      )
    ) unless on (run) run:perfd_coverage:ratio > 1

- record: run_phase:perfd_phase:ratio
  expr: |
    sum by (run, phase) (perfd_run_phase_ratio * ignoring (phase) group_left () perfd_local_devices)
      / on (run) group_left () (
        sum by (run) (perfd_local_devices and ignoring (phase) perfd_run_phase_ratio) > 0
      )
    unless on (run) run:perfd_coverage:ratio > 1

# If only some daemons of a run name one of these four causes, the fault is a slow node.
- record: run_cause:perfd_bottleneck:ratio
  expr: |
    min by (run, cause) (perfd_run_bottleneck_ratio and ignoring (cause) perfd_local_devices > 0)
    unless count by (run, cause) (
      perfd_run_bottleneck_ratio{cause=~"communication|gc|optimizer|rest"}
      and ignoring (cause) perfd_local_devices > 0
    ) < on (run) group_left () count by (run) (perfd_local_devices > 0)

# The daemon that knows of every pause has the lowest goodput, so this takes the minimum.
- record: run:perfd_goodput:ratio
  expr: |
    min by (run) (perfd_run_goodput_ratio and perfd_local_devices > 0)
    unless run:perfd_coverage:ratio > 1
