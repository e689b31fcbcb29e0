<% set per_flop = "perfd_rank_compute_seconds_per_flop" %>
<% set several_daemons = "count by (run) (perfd_local_devices > 0) > 1" %>
<% set device_peak = "perfd_local_peak_flops_per_second / (perfd_local_devices > 0)" %>
<% set mixed_peaks = "max by (run) (%s)\n      > 1.05 * min by (run) (%s)" % (device_peak, device_peak) %>
# A daemon compares only the ranks that report to it. The next rules compare each rank with the
# whole run, as one daemon would: with the lower median of the other ranks of its pipeline stage.
# Without a pipeline, no series has the label pipeline_stage.
# Unlike a daemon, which names at most 16 ranks, the rules name any number. They have no statistical
# test, so their alerts wait for minutes to rule out chance. A slow host needs ten minutes of data.
- record: run:perfd_peers_seconds_per_flop:median
  expr: |
    @{peers(per_flop)}

- record: run:perfd_peers_step_flops:median
  expr: |
    @{peers("perfd_rank_step_flops")}

- record: run:perfd_peers_data:median
  expr: |
    @{peers("perfd_rank_data_ratio")}

- record: run_rank:perfd_host:ratio
  expr: |
    sum by (run, rank, pipeline_stage) (rate(perfd_rank_phase_seconds_total{phase=~"gc|optimizer|rest"}[10m]))
    and on (run, rank) perfd_rank_compute_ratio

- record: run_rank:perfd_communication:ratio
  expr: |
    sum by (run, rank, pipeline_stage) (rate(perfd_rank_phase_seconds_total{phase="communication"}[10m]))

- record: run:perfd_peers_host:median
  expr: |
    @{peers("run_rank:perfd_host:ratio")}

# The share of a step that a rank spends on what its peers may wait for.
- record: run_rank:perfd_busy:ratio
  expr: |
    sum by (run, rank, pipeline_stage) (
      max by (run, rank, pipeline_stage) (perfd_rank_compute_ratio)
      or label_replace(max by (run, rank, pipeline_stage) (perfd_rank_data_ratio), "part", "data", "", "")
      or label_replace(run_rank:perfd_host:ratio, "part", "host", "", "")
    )

# The few ranks that stand out. Each read of all ranks costs time, so the next rules share these.
- record: run_rank:perfd_more_work:ratio
  expr: |
    max by (run, rank, pipeline_stage) (perfd_rank_step_flops)
      / on (run, pipeline_stage) group_left () run:perfd_peers_step_flops:median > 1.02

- record: run_rank:perfd_more_time:ratio
  expr: |
    max by (run, rank, pipeline_stage) (@{per_flop})
      / on (run, pipeline_stage) group_left () run:perfd_peers_seconds_per_flop:median >= @{slow_device.threshold}

# A rank is not slow if it only waits for a peer's loader, or has much longer sequences. For the
# first test, a quartile is close enough to the median.
- record: run_rank:perfd_slow_device:ratio
  expr: |
    run_rank:perfd_more_time:ratio
    and run_rank:perfd_busy:ratio >= on (run, pipeline_stage) group_left () (
      quantile by (run, pipeline_stage) (0.25, run_rank:perfd_busy:ratio) + @{slow_device.min_cost}
    )
    unless run_rank:perfd_more_time:ratio ^ 2 < run_rank:perfd_more_work:ratio

# A rank's host is slow only if its peers really wait for it.
# A rank with more work may need more time for it.
- record: run_rank:perfd_slow_host:ratio
  expr: |
    run_rank:perfd_host:ratio >= on (run, pipeline_stage) group_left () (
      run:perfd_peers_host:median
      + clamp_min(@{slow_host_factor - 1} * run:perfd_peers_host:median, @{slow_host.threshold})
    )
    and run_rank:perfd_communication:ratio <= on (run, pipeline_stage) group_left () (
      quantile by (run, pipeline_stage) (0.75, run_rank:perfd_communication:ratio) - @{slow_host.threshold} / 2
    )
    unless run_rank:perfd_host:ratio / run_rank:perfd_more_work:ratio
      < on (run, pipeline_stage) group_left () @{slow_host_factor} * run:perfd_peers_host:median

- record: run_rank:perfd_slow_input:ratio
  expr: |
    max by (run, rank, pipeline_stage) (perfd_rank_data_ratio) >= on (run, pipeline_stage) group_left () (
      run:perfd_peers_data:median + clamp_min(run:perfd_peers_data:median, @{slow_input.threshold})
    )

# The excess must be more than varying batches give by chance. A faster device may get more work,
# so this is absent if the run's devices have different peaks.
- record: run_rank:perfd_imbalance:ratio
  expr: |
    run_rank:perfd_more_work:ratio >= on (run, pipeline_stage) group_left () clamp_min(
      exp(7 * quantile by (run, pipeline_stage) (0.75, perfd_rank_step_flops_error_ratio)), @{imbalance.threshold}
    )
    unless on (run) @{mixed_peaks}

# One slow rank among several does not make its stage slow.
- record: run_stage:perfd_busy:ratio
  expr: |
    @{peers('run_rank:perfd_busy:ratio{pipeline_stage!=""}')}
    and on (run, pipeline_stage) run:perfd_peers_seconds_per_flop:median

- record: run:perfd_other_stages_busy:median
  expr: |
    @{peers("run_stage:perfd_busy:ratio", "run")}

- record: run_stage:perfd_slow_pipeline_stage:ratio
  expr: |
    topk by (run) (1, run_stage:perfd_busy:ratio) / on (run) group_left () run:perfd_other_stages_busy:median
      >= @{slow_pipeline_stage.threshold}
    and run_stage:perfd_busy:ratio
      >= on (run) group_left () run:perfd_other_stages_busy:median + @{slow_pipeline_stage.min_cost}

# By UUID, because a rank may report to one daemon while another reads its GPU.
- record: run_rank:perfd_throttled:ratio
  expr: |
    max by (run, rank) (
      (perfd_rank_info{uuid!=""} and on (run, instance) perfd_local_devices > 0)
      * on (uuid) group_left () max by (uuid) (
        avg_over_time(
          perfd_gpu_throttled{reason=~"sw_thermal|hw_thermal|hw_power_brake|hw_slowdown"}[2m]
        )
      )
    ) >= @{throttled.threshold}

# When each daemon had live ranks of a run. This is far cheaper to look back on than a subquery.
- record: instance_run:perfd_live:timestamp_seconds
  expr: |
    timestamp(perfd_local_devices) and perfd_local_devices > 0

- record: run_rank:perfd_behind:info
  expr: |
    group by (run, rank, pipeline_stage) (
      perfd_rank_step == on (run, pipeline_stage) group_left () (
        min by (run, pipeline_stage) (perfd_rank_step)
        and on (run) perfd_run_state{state="stalled"} == 1
      )
    )

# In a stall, the ranks that are gone or silent. If there are none, a minority that is behind.
# A node does not count if the run continued without it.
- record: run_rank:perfd_hung:info
  expr: |
    (
      group by (run, rank) (
        (
          last_over_time(perfd_rank_step[30m])
          unless on (run, rank) (perfd_rank_step and on (run, instance) perfd_local_devices > 0)
          unless on (run, instance) (
            time() - max_over_time(instance_run:perfd_live:timestamp_seconds[30m]) - 150
            > on (run) group_left () min by (run) (perfd_rank_last_step_age_seconds)
          )
        )
        and on (run) run:perfd_coverage:ratio < 1
        unless on (run) max_over_time(perfd_local_ended_devices[30m]) > 0
      )
      or on (run) run_rank:perfd_behind:info
      and on (run, pipeline_stage) 2 * count by (run, pipeline_stage) (run_rank:perfd_behind:info)
        <= count by (run, pipeline_stage) (perfd_rank_step)
    )
    and on (run) (perfd_run_state{state="stalled"} == 1)
    unless on (run) perfd_run_state{state=~"running|paused|failed"} == 1

# Every finding of a live run. If it spans several daemons and has the series, the rules above decide
# which ranks are slow. To its own daemon, one node's slow loaders look like the whole run's.
- record: run_rank_kind:perfd_finding:info
  expr: |
    group by (run, rank, kind) (
      (
        perfd_run_finding and ignoring (kind, rank) perfd_local_devices > 0
        unless ((
          perfd_run_finding{kind=~"slow_device|slow_host|slow_input", rank!=""}
          and on (run) (run:perfd_peers_seconds_per_flop:median or run:perfd_peers_data:median)
          or perfd_run_finding{kind="imbalance"} and on (run) run:perfd_peers_step_flops:median
          unless on (run) @{mixed_peaks}
          or perfd_run_finding{kind="slow_input", rank=""}
          and on (run) run:perfd_peers_data:median < @{slow_input.threshold}
        ) and on (run) @{several_daemons})
        unless (perfd_run_finding{kind="bottleneck"} unless on (run) run_cause:perfd_bottleneck:ratio)
      )
      or (
<% for kind in ("slow_device", "slow_host", "slow_input", "imbalance") %>
        @{"or " * (not loop.first)}@{labelled("run_rank:perfd_%s:ratio" % kind, "kind", kind)}
<% endfor %>
        or @{labelled("run_stage:perfd_slow_pipeline_stage:ratio", "kind", "slow_pipeline_stage")}
      ) and on (run) @{several_daemons}
      or @{labelled("run_rank:perfd_throttled:ratio", "kind", "throttled")}
      or @{labelled("run_rank:perfd_hung:info", "kind", "hung_rank")}
    )
