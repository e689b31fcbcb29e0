# Prometheus rules for perfd. docs/alerts.md explains them.
# Generated from tools/rules/ by `make dashboards`.
# A rule reads the results of the rules before it. vmalert, Thanos and Mimir give it those one
# evaluation later, so their alerts come later.
groups:
  - name: perfd
    interval: 30s
    rules:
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
            1 * (perfd_run_state{state="failed"} == 1)
            or 2 * (perfd_run_state{state="silent"} == 1)
            or 3 * (perfd_run_state{state="paused"} == 1)
            or 4 * (perfd_run_state{state="stalled"} == 1)
            or 5 * (perfd_run_state{state="starting"} == 1)
            or 7 * (perfd_run_state{state="exited"} == 1)
            or 8 * (perfd_run_state{state="finished"} == 1)
            or 9 * (perfd_run_state{state="cancelled"} == 1)
            or 6 * (perfd_run_state{state="running"} == 1)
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
          and run:perfd_state:code == 2
          unless on (run) (last_over_time(perfd_local_devices[5m]) > 0 unless perfd_local_devices)
          unless on (run) last_over_time(ALERTS{alertname="PerfdRunStalled", alertstate="firing"}[2m])

      # The state, but only when it shows whether the run is alive. After a failed rank has expired, the
      # ranks that stalled or exited after it must not count as a recovery. A new start must not either.
      - record: run:perfd_decisive_state:code
        expr: |
          (run:perfd_state:code <= 2 unless run:perfd_silent_together:info)
          or run:perfd_state:code == 6
          or (run:perfd_state:code >= 7 and run:perfd_whole:info)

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

      # A daemon compares only the ranks that report to it. The next rules compare each rank with the
      # whole run, as one daemon would: with the lower median of the other ranks of its pipeline stage.
      # Without a pipeline, no series has the label pipeline_stage.
      # Unlike a daemon, which names at most 16 ranks, the rules name any number. They have no statistical
      # test, so their alerts wait for minutes to rule out chance. A slow host needs ten minutes of data.
      - record: run:perfd_peers_seconds_per_flop:median
        expr: |
          max by (run, pipeline_stage) (perfd_rank_compute_seconds_per_flop
            <= on (run, pipeline_stage) group_left () (1 + 1e-12) * quantile by (run, pipeline_stage) (0.499999, perfd_rank_compute_seconds_per_flop))

      - record: run:perfd_peers_step_flops:median
        expr: |
          max by (run, pipeline_stage) (perfd_rank_step_flops
            <= on (run, pipeline_stage) group_left () (1 + 1e-12) * quantile by (run, pipeline_stage) (0.499999, perfd_rank_step_flops))

      - record: run:perfd_peers_data:median
        expr: |
          max by (run, pipeline_stage) (perfd_rank_data_ratio
            <= on (run, pipeline_stage) group_left () (1 + 1e-12) * quantile by (run, pipeline_stage) (0.499999, perfd_rank_data_ratio))

      - record: run_rank:perfd_host:ratio
        expr: |
          sum by (run, rank, pipeline_stage) (rate(perfd_rank_phase_seconds_total{phase=~"gc|optimizer|rest"}[10m]))
          and on (run, rank) perfd_rank_compute_ratio

      - record: run_rank:perfd_communication:ratio
        expr: |
          sum by (run, rank, pipeline_stage) (rate(perfd_rank_phase_seconds_total{phase="communication"}[10m]))

      - record: run:perfd_peers_host:median
        expr: |
          max by (run, pipeline_stage) (run_rank:perfd_host:ratio
            <= on (run, pipeline_stage) group_left () (1 + 1e-12) * quantile by (run, pipeline_stage) (0.499999, run_rank:perfd_host:ratio))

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
          max by (run, rank, pipeline_stage) (perfd_rank_compute_seconds_per_flop)
            / on (run, pipeline_stage) group_left () run:perfd_peers_seconds_per_flop:median >= 1.15

      # A rank is not slow if it only waits for a peer's loader, or has much longer sequences. For the
      # first test, a quartile is close enough to the median.
      - record: run_rank:perfd_slow_device:ratio
        expr: |
          run_rank:perfd_more_time:ratio
          and run_rank:perfd_busy:ratio >= on (run, pipeline_stage) group_left () (
            quantile by (run, pipeline_stage) (0.25, run_rank:perfd_busy:ratio) + 0.02
          )
          unless run_rank:perfd_more_time:ratio ^ 2 < run_rank:perfd_more_work:ratio

      # A rank's host is slow only if its peers really wait for it.
      # A rank with more work may need more time for it.
      - record: run_rank:perfd_slow_host:ratio
        expr: |
          run_rank:perfd_host:ratio >= on (run, pipeline_stage) group_left () (
            run:perfd_peers_host:median
            + clamp_min(0.5 * run:perfd_peers_host:median, 0.1)
          )
          and run_rank:perfd_communication:ratio <= on (run, pipeline_stage) group_left () (
            quantile by (run, pipeline_stage) (0.75, run_rank:perfd_communication:ratio) - 0.1 / 2
          )
          unless run_rank:perfd_host:ratio / run_rank:perfd_more_work:ratio
            < on (run, pipeline_stage) group_left () 1.5 * run:perfd_peers_host:median

      - record: run_rank:perfd_slow_input:ratio
        expr: |
          max by (run, rank, pipeline_stage) (perfd_rank_data_ratio) >= on (run, pipeline_stage) group_left () (
            run:perfd_peers_data:median + clamp_min(run:perfd_peers_data:median, 0.1)
          )

      # The excess must be more than varying batches give by chance. A faster device may get more work,
      # so this is absent if the run's devices have different peaks.
      - record: run_rank:perfd_imbalance:ratio
        expr: |
          run_rank:perfd_more_work:ratio >= on (run, pipeline_stage) group_left () clamp_min(
            exp(7 * quantile by (run, pipeline_stage) (0.75, perfd_rank_step_flops_error_ratio)), 1.15
          )
          unless on (run) max by (run) (perfd_local_peak_flops_per_second / (perfd_local_devices > 0))
            > 1.05 * min by (run) (perfd_local_peak_flops_per_second / (perfd_local_devices > 0))

      # One slow rank among several does not make its stage slow.
      - record: run_stage:perfd_busy:ratio
        expr: |
          max by (run, pipeline_stage) (run_rank:perfd_busy:ratio{pipeline_stage!=""}
            <= on (run, pipeline_stage) group_left () (1 + 1e-12) * quantile by (run, pipeline_stage) (0.499999, run_rank:perfd_busy:ratio{pipeline_stage!=""}))
          and on (run, pipeline_stage) run:perfd_peers_seconds_per_flop:median

      - record: run:perfd_other_stages_busy:median
        expr: |
          max by (run) (run_stage:perfd_busy:ratio
            <= on (run) group_left () (1 + 1e-12) * quantile by (run) (0.499999, run_stage:perfd_busy:ratio))

      - record: run_stage:perfd_slow_pipeline_stage:ratio
        expr: |
          topk by (run) (1, run_stage:perfd_busy:ratio) / on (run) group_left () run:perfd_other_stages_busy:median
            >= 1.15
          and run_stage:perfd_busy:ratio
            >= on (run) group_left () run:perfd_other_stages_busy:median + 0.05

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
          ) >= 0.3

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
                unless on (run) max by (run) (perfd_local_peak_flops_per_second / (perfd_local_devices > 0))
            > 1.05 * min by (run) (perfd_local_peak_flops_per_second / (perfd_local_devices > 0))
                or perfd_run_finding{kind="slow_input", rank=""}
                and on (run) run:perfd_peers_data:median < 0.1
              ) and on (run) count by (run) (perfd_local_devices > 0) > 1)
              unless (perfd_run_finding{kind="bottleneck"} unless on (run) run_cause:perfd_bottleneck:ratio)
            )
            or (
              label_replace(run_rank:perfd_slow_device:ratio, "kind", "slow_device", "", "")
              or label_replace(run_rank:perfd_slow_host:ratio, "kind", "slow_host", "", "")
              or label_replace(run_rank:perfd_slow_input:ratio, "kind", "slow_input", "", "")
              or label_replace(run_rank:perfd_imbalance:ratio, "kind", "imbalance", "", "")
              or label_replace(run_stage:perfd_slow_pipeline_stage:ratio, "kind", "slow_pipeline_stage", "", "")
            ) and on (run) count by (run) (perfd_local_devices > 0) > 1
            or label_replace(run_rank:perfd_throttled:ratio, "kind", "throttled", "", "")
            or label_replace(run_rank:perfd_hung:info, "kind", "hung_rank", "", "")
          )

      # The labels of each run's newest attempt. The value is the time, so that a query can pick the latest.
      # PromQL cannot keep labels by prefix. So this drops the usual labels of a target, and if the run's
      # daemons still differ, it keeps only the usual labels of an owner.
      - record: run:perfd_labels:timestamp_seconds
        expr: |
          time() * (
            group without (instance, job, node, host, pod, container, endpoint, service, namespace) (
              perfd_run_labels and on (run, instance) max by (run, instance) (perfd_run_start_time_seconds) >= on (run) group_left () max by (run) (perfd_run_start_time_seconds) - 60
            )
            and on (run) count by (run) (group without (instance, job, node, host, pod, container, endpoint, service, namespace) (
              perfd_run_labels and on (run, instance) max by (run, instance) (perfd_run_start_time_seconds) >= on (run) group_left () max by (run) (perfd_run_start_time_seconds) - 60
            )) == 1
            or on (run) 1 + 0 * topk by (run) (1, max by (run, label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) (
              perfd_run_labels * on (run, instance) group_left () max by (run, instance) (perfd_run_start_time_seconds)
            ))
            or on (run) group by (run) (perfd_run_start_time_seconds)
          )

      # New labels would make a new alert. So a run keeps its labels while it is stalled or down.
      - record: run:perfd_owner:info
        expr: |
          topk by (run) (1, group without (alertname, alertstate, severity) (ALERTS{alertname=~"PerfdRunStalled|PerfdRunDown"}))
          or on (run) 1 + 0 * topk by (run) (1, last_over_time(run:perfd_labels:timestamp_seconds[2h]))
          or on (run) group by (run) (last_over_time(run:perfd_state:code[2h]))

      # When a daemon with live ranks last answered, if it no longer does. This ends once the run has
      # been whole without it.
      - record: instance_run:perfd_lost:timestamp_seconds
        expr: |
          max by (run, instance) (
            max_over_time(instance_run:perfd_live:timestamp_seconds[30m])
            and last_over_time(perfd_local_devices[30m]) > 0
            unless on (instance) perfd_build_info
          ) > on (run) group_left () (
            max_over_time(timestamp(run:perfd_whole:info)[30m:30s]) - 120
            or 0 * group by (run) (last_over_time(perfd_local_devices[30m]))
          )

      # The findings, and the ranks that have failed.
      - record: run_rank_kind:perfd_suspect:info
        expr: |
          run_rank_kind:perfd_finding:info
          or group by (run, rank, kind) (
            perfd_run_finding{kind="failed_rank", rank!=""} unless on (run) run:perfd_whole:info
          )

      # The process of each such rank: the live one, or else the newest.
      # Without rank series, only the daemon is known.
      - record: run_rank:perfd_suspect_process:info
        expr: |
          1 + 0 * topk by (run, rank) (1, max by (run, rank, host, instance, uuid) (
            (
              perfd_rank_info and on (run, instance) perfd_local_devices > 0
              or on (run, rank) (
                last_over_time(perfd_rank_info{uuid!=""}[30m])
                or on (run, rank, instance) last_over_time(perfd_rank_info{uuid=""}[30m])
              ) * on (run, instance) group_left ()
                max by (run, instance) (last_over_time(perfd_run_start_time_seconds[30m]))
              or on (run, rank) perfd_run_finding{rank!=""}
            ) and on (run, rank) run_rank_kind:perfd_suspect:info
          ))

      - record: instance_gpu:perfd_suspect_gpu:info
        expr: |
          group by (instance, gpu, uuid) (
            (
              last_over_time(perfd_gpu_up{uuid!=""}[30m])
              or label_replace(perfd_gpu_slice_info, "uuid", "$1", "slice", "(.+)")
            ) and on (uuid) run_rank:perfd_suspect_process:info
          )

      # `instance` becomes the daemon that reads the rank's GPU. The rank's own daemon comes first.
      # If no daemon reads the GPU, `instance` is the daemon that the rank reports to, and there is no `gpu`.
      - record: run_rank_kind:perfd_located:info
        expr: |
          run_rank_kind:perfd_suspect:info * on (run, rank) group_left (host, instance, gpu, uuid) (
            run_rank:perfd_suspect_process:info * on (instance, uuid) group_left (gpu)
              topk by (instance, uuid) (1, instance_gpu:perfd_suspect_gpu:info)
            or on (run, rank) run_rank:perfd_suspect_process:info * on (uuid) group_left (instance, gpu)
              topk by (uuid) (1, instance_gpu:perfd_suspect_gpu:info)
            or on (run, rank) run_rank:perfd_suspect_process:info
          )
          or on (run, rank, kind) run_rank_kind:perfd_suspect:info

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
            ) > 0.3,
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
          instance_gpu_problem:perfd_gpu:info * on (uuid, problem) group_left (run, label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace)
            topk by (uuid, problem) (1, label_replace(
              ALERTS{alertname=~"PerfdGpu.+", run!=""}, "problem", "$1", "alertname", "(.+)"
            ))
          or on (uuid, problem) instance_gpu_problem:perfd_gpu:info
            * on (uuid) group_left (run, label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) (
              group by (run, uuid) (bottomk by (uuid) (1, run_uuid:perfd_gpu_user:timestamp_seconds))
              * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
              or on (uuid) topk by (uuid) (1, ALERTS{alertname="PerfdGpuFaulty", run!=""})
            )
          or on (uuid, problem) instance_gpu_problem:perfd_gpu:info

      - alert: PerfdDaemonDown
        expr: |
          max without (problem) (instance_problem:perfd_node:info{problem="PerfdDaemonDown"})
        for: 2m
        labels:
          severity: warning
          fault: node
        annotations:
          summary: "perfd on {{ $labels.instance }} does not answer"
          description: >-
            Either the node or its daemon is down. If a run has stopped too, PerfdRunStopped also fires.
            Check the node first, and then the daemon's log.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=83409"

      - alert: PerfdNvmlStuck
        expr: |
          max without (problem) (instance_problem:perfd_node:info{problem="PerfdNvmlStuck"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "NVML on {{ $labels.instance }} is stuck or failing"
          description: >-
            The daemon gets no GPU readings. Its /healthz shows the cause. Try nvidia-smi, and look for
            Xid errors in the kernel log.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=24276"

      - alert: PerfdNoGpus
        expr: |
          max without (problem) (instance_problem:perfd_node:info{problem="PerfdNoGpus"})
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has GPUs, but perfd sees none"
          description: >-
            No alert can fire for these GPUs. The daemon's /healthz shows the cause. Check the driver, and
            give the daemon's container access to the GPUs.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=26820"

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
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=73359"

      - alert: PerfdGpuLost
        expr: |
          max without (problem) (instance_gpu_run:perfd_gpu:info{problem="PerfdGpuLost"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is lost{{ with $labels.run }} (run {{ . }}){{ end }}"
          description: >-
            The GPU no longer answers the driver. Drain the node, and look for Xid errors in the kernel
            log.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=12242"

      - alert: PerfdGpuThermalThrottling
        expr: |
          max without (problem) (instance_gpu_run:perfd_gpu:info{problem="PerfdGpuThermalThrottling"})
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is slowed by heat{{ with $labels.run }} (run {{ . }}){{ end }}"
          description: >-
            All ranks of the run wait for this GPU. Check the GPU's cooling, or move the run off this
            node.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=11375"

      - alert: PerfdGpuXid
        expr: |
          max without (problem) (instance_gpu_run:perfd_gpu:info{problem="PerfdGpuXid"})
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} had Xid {{ $labels.xid }}{{ with $labels.run }} (run {{ . }}){{ end }}"
          description: >-
            This Xid code means a hardware fault. Drain the node, and read its kernel log.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=56311"

      - alert: PerfdGpuEccErrors
        expr: |
          max without (problem) (instance_gpu_run:perfd_gpu:info{problem="PerfdGpuEccErrors"})
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has uncorrectable memory errors{{ with $labels.run }} (run {{ . }}){{ end }}"
          description: >-
            The GPU's results since the error may be wrong. Go back to an earlier checkpoint, and reset
            the GPU.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=33727"

      - alert: PerfdGpuRemapPending
        expr: |
          max without (problem) (instance_gpu_run:perfd_gpu:info{problem="PerfdGpuRemapPending"})
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} needs a reset{{ with $labels.run }} (run {{ . }}){{ end }}"
          description: >-
            A reset replaces a bad part of the GPU's memory. Drain the node, stop perfd, and reset the
            GPU.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=83973"

      - alert: PerfdGpuRemapFailed
        expr: |
          max without (problem) (instance_gpu_run:perfd_gpu:info{problem="PerfdGpuRemapFailed"})
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} could not remap a bad memory row{{ with $labels.run }} (run {{ . }}){{ end }}"
          description: >-
            The GPU's memory cannot be repaired. Take the GPU out of service.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=78514"

      # One broken GPU raises several of the alerts above, at different times. This alert fires while
      # any of them does. It also keeps firing while the run that the GPU stopped is down.
      - alert: PerfdGpuFaulty
        expr: |
          group without (alertname, alertstate, severity, xid, kind) (ALERTS{alertname=~"PerfdGpuLost|PerfdGpuXid|PerfdGpuEccErrors|PerfdGpuRemapFailed", alertstate="firing"})
          or on (instance, gpu) (
            group without (alertname, alertstate, severity) (ALERTS{alertname=~"PerfdGpuFaulty"})
            and on (instance, gpu) (
              ALERTS{alertname=~"PerfdGpuLost|PerfdGpuXid|PerfdGpuEccErrors|PerfdGpuRemapFailed|PerfdGpuRemapPending"}
              or ALERTS{alertname="PerfdRunStopped", fault="gpu"}
            )
          )
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has a hardware fault{{ with $labels.run }} (run {{ . }}){{ end }}"
          description: >-
            {{ range printf "instance_gpu_problem:perfd_gpu:info{instance=%q,gpu=%q}" $labels.instance $labels.gpu | query }}{{
            if eq .Labels.problem "PerfdGpuLost" }}The GPU no longer answers the driver. {{
            else if eq .Labels.problem "PerfdGpuXid" }}The GPU had Xid {{ .Labels.xid }}. {{
            else if eq .Labels.problem "PerfdGpuEccErrors" }}The GPU has uncorrectable memory errors, so its results may be wrong. {{
            else if eq .Labels.problem "PerfdGpuRemapFailed" }}The GPU's memory cannot be repaired. {{ end }}{{ end }}Drain
            the node. If the run on this GPU has stopped, restart the job on other GPUs.
          dashboard_url: "http://localhost:3000/d/perfd-node?var-instance={{ $labels.instance | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=10291"

      # The second half finds a run whose series ended while it was active, as when its only node dies.
      # The rule then waits five more minutes, in case the daemon is only restarting. It does not wait if
      # the run had stalled. A daemon that is cancelled with its job may show that for only one scrape,
      # which can fall between two evaluations.
      - record: run:perfd_down:code
        expr: |
          last_over_time(run:perfd_decisive_state:code[1h]) <= 2
          or (
            last_over_time(run:perfd_state:code[1h]) > 2 <= 6
            unless run:perfd_state:code
            unless (
              last_over_time(run:perfd_state:code[5m]) unless on (run) (
                last_over_time(run:perfd_state:code[5m]) == 4
                and on (run) last_over_time(ALERTS{alertname=~"PerfdRunStalled", alertstate="firing"}[6m])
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
            run:perfd_state:code == 4
            unless on (run) (
              perfd_run_state{state="running"} == 1
              and ignoring (state) max_over_time(perfd_run_state{state="paused"}[30m]) == 1
            )
            unless on (run) (
              perfd_run_state{state="starting"} == 1
              and on (run, instance) max_over_time(perfd_stage_items_per_second[30m]) > 0
            )
            or run:perfd_down:code and on (run) ALERTS{alertname=~"PerfdRunStalled", alertstate="firing"}
            unless on (run) ALERTS{alertname=~"PerfdRunDown", alertstate="firing"}
          ) * on (run) group_right () run:perfd_owner:info
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has stopped stepping"
          description: >-
            The run's processes are alive and hold their GPUs, but they report no steps. Run `perfd
            stacks` to see where each rank is.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=98230"

      - alert: PerfdRunDown
        expr: |
          run:perfd_down:code * on (run) group_right () run:perfd_owner:info
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has {{ if eq $value 1.0 }}failed{{ else }}gone silent{{ end }}"
          description: >-
            A process failed, some ranks died before the others, or a node is lost. This alert clears when
            the run makes steps again under the same name, or an hour after the run's last data.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=49002"

      - alert: PerfdRunSilent
        expr: |
          (
            run:perfd_silent_together:info
            and min by (run) (perfd_local_snapshot_age_seconds) < 300
            unless on (run) ALERTS{alertname="PerfdRunDown"}
          ) * on (run) group_right () run:perfd_owner:info
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "All ranks of run {{ $labels.run }} have stopped together"
          description: >-
            The job was cancelled or killed. If nobody cancelled it, read its log. This alert clears five
            minutes after the run stopped. If you start a job with `perfd run`, cancelling it raises no
            alert.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=74760"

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
          ) * on (run) group_right () run:perfd_owner:info
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} keeps restarting"
          description: >-
            The run has restarted at least three times in 15 minutes. Read the log of an attempt that
            failed.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=25821"

      # Ranks that have ended normally are not missing, even if they expire during a last checkpoint.
      # If the cause is a daemon that is down, `instance` names it.
      - alert: PerfdRanksMissing
        expr: |
          (
            run:perfd_coverage:ratio < 1
            and (run:perfd_state:code >= 3 <= 6)
            unless run:perfd_whole:info
            unless (
              run:perfd_state:code == 3
              and on (run) max_over_time(perfd_local_ended_devices[1h]) > 0
            )
          ) * on (run) group_right () run:perfd_owner:info
          * on (run) group_left (instance) (
            topk by (run) (1, group by (run, instance) (
              (ALERTS{alertname="PerfdRanksMissing", instance!=""} or on (run) instance_run:perfd_lost:timestamp_seconds)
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
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=49654"

      - alert: PerfdDuplicateRun
        expr: |
          (
            group by (run) (
              (perfd_run_finding{kind="duplicate_rank"} and ignoring (kind, rank) perfd_local_devices > 0)
              or run:perfd_coverage:ratio > 1
            )
          ) * on (run) group_right () run:perfd_owner:info
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Two jobs report as run {{ $labels.run }}"
          description: >-
            perfd shows no rates for this run, because they would be wrong. Give each job its own
            PERFD_RUN, or end the processes that an earlier attempt left behind. This alert also fires if
            Prometheus scrapes a daemon twice.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=98786"

      # This takes the best MFU of ten minutes in which the run was mostly running. So a checkpoint or a
      # hang does not count. A usual MFU above 1 was a wrong count, so a fall from there raises no alert.
      - alert: PerfdMfuDrop
        expr: |
          (
            max_over_time(run:perfd_mfu:ratio[10m])
              / (quantile_over_time(0.75, run:perfd_mfu:ratio[6h] offset 10m) > 0 <= 1) < 0.8
            and quantile_over_time(0.5, run:perfd_state:code[10m]) == 6
            and run:perfd_mfu:ratio
          ) * on (run) group_right () run:perfd_owner:info
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} is at {{ $value | humanizePercentage }} of its usual MFU"
          description: >-
            The run has been slower than usual for ten minutes. Look for a hot or slow GPU, a slow data
            loader, or a change in the batches.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=69394"

      # This alert fires together with the alert for the stall, and says which rank to look at.
      - alert: PerfdRankHung
        expr: |
          group without (kind) (run_rank_kind:perfd_located:info{kind="hung_rank"})
          * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
          and on (run) ALERTS{alertname=~"PerfdRunStalled|PerfdRunDown", alertstate="firing"}
          and on (run, rank) run_rank_kind:perfd_finding:info{rank!=""}
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} holds up run {{ $labels.run }} ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }})"
          description: >-
            This rank stopped first, or it no longer reports. Run `perfd stacks` to see where it is, and
            read its node's kernel log.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=65505"

      - alert: PerfdSlowDevice
        expr: |
          group without (kind) (run_rank_kind:perfd_located:info{kind="slow_device"})
          * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} computes slower than its peers ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }})"
          description: >-
            This rank takes more time for each FLOP, and the other ranks wait for it. Check its GPU's
            clocks and power limit, or replace its node.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=34206"

      - alert: PerfdSlowHost
        expr: |
          group without (kind) (run_rank_kind:perfd_located:info{kind="slow_host"})
          * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The host of rank {{ $labels.rank }} holds up run {{ $labels.run }} ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }})"
          description: >-
            This rank spends more time than its peers in garbage collection, the optimizer or its own
            code. Look at its phases, and at its node's CPUs.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=1789"

      # A daemon that has all stages also finds one without FLOPs, but gives no label for the stage.
      - alert: PerfdSlowPipelineStage
        expr: |
          (
            group by (run, pipeline_stage) (run_stage:perfd_slow_pipeline_stage:ratio)
            or on (run) group by (run) (run_rank_kind:perfd_finding:info{kind="slow_pipeline_stage"})
          ) * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.pipeline_stage }}Stage {{ . }}{{ else }}A stage{{ end }} holds up the pipeline of run {{ $labels.run }}"
          description: >-
            This stage works longer in each step than the other stages, and they wait for it. Give it
            fewer layers. If the stages have equal work, check the clocks of this stage's GPUs.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=42768"

      # A bottleneck is a chance to save money. It is not an outage. Of the owner's labels, it has only the
      # standard ones.
      - alert: PerfdBottleneck
        expr: |
          run_cause:perfd_bottleneck:ratio * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Run {{ $labels.run }} spends {{ $value | humanizePercentage }} of its step time on {{ $labels.cause }}"
          description: >-
            Run `perfd top` to see the usual fix, and what the MFU would be without this cause.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=77797"

      - alert: PerfdSlowInput
        expr: |
          group without (kind) (run_rank_kind:perfd_located:info{kind="slow_input"})
          * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.rank }}Rank {{ . }} of run{{ else }}Run{{ end }} {{ $labels.run }} waits for data{{ if $labels.rank }} ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }}){{ end }}"
          description: >-
            Waiting for data takes a tenth of the time or more. Check the data loader's
            workers, the shard and the storage.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=19089"

      - alert: PerfdImbalance
        expr: |
          group without (kind) (run_rank_kind:perfd_located:info{kind="imbalance"})
          * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} is given more work than its peers ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }})"
          description: >-
            The other ranks wait for this rank at every step. Shuffle across shards, or balance the
            batches by length.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=97083"

      # Heat has an alert of its own.
      - alert: PerfdRankThrottled
        expr: |
          group without (kind) (run_rank_kind:perfd_located:info{kind="throttled"})
          * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
          unless on (instance, gpu) ALERTS{alertname="PerfdGpuThermalThrottling"}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The GPU of rank {{ $labels.rank }} of run {{ $labels.run }} is throttled ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }})"
          description: >-
            The hardware has lowered this GPU's clocks. Check the GPU's power supply, or move the run off
            this node.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=6096"

      # This alert finds what PerfdMfuDrop misses: a smaller or slower fall, or a run without an MFU.
      - alert: PerfdSlowdown
        expr: |
          (
            group by (run) (run_rank_kind:perfd_finding:info{kind="slowdown"})
            unless on (run) ALERTS{alertname="PerfdMfuDrop"}
          ) * on (run) group_right () run:perfd_owner:info
        for: 11m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} is slower than it was"
          description: >-
            The run's throughput is clearly lower than before. Pauses are not counted. Look at the run's
            other findings, and at its memory use.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=49797"

      - alert: PerfdStageSlowdown
        expr: |
          group without (kind) (run_rank_kind:perfd_located:info{kind="stage_slowdown"})
          * on (run) group_left (label_team, label_project, label_user, label_slurm_job, label_slurm_account, label_slurm_partition, label_k8s_namespace) run:perfd_owner:info
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} prepares its data more slowly than before ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }})"
          description: >-
            A stage such as tokenizing runs at half its earlier rate or less. Look at
            this rank's memory use.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=54883"

      - alert: PerfdUnknownPeak
        expr: |
          (
            group by (run) (
              perfd_run_finding{kind="unknown_peak"} and ignoring (kind, rank) perfd_local_devices > 0
            )
          ) * on (run) group_right () run:perfd_owner:info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} has a device whose peak is unknown"
          description: >-
            The daemon cannot compute MFU without the device's peak FLOP/s. Add the device and precision
            to the daemon's --peaks file, or set PERFD_PEAK_TFLOPS in the trainer.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=14710"

      - alert: PerfdImplausibleMfu
        expr: |
          (
            group by (run) (
              perfd_run_finding{kind="implausible_mfu"} and ignoring (kind, rank) perfd_local_devices > 0
            )
          ) * on (run) group_right () run:perfd_owner:info
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} reports more FLOP/s than its peak"
          description: >-
            Either the run's FLOP counts or its peak FLOP/s are wrong. Check cumulative, shared_by, scope,
            devices and precision in the trainer.
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=35083"

      # The runs that have stopped, with their state, or 0 if they have no series. A node that is down
      # confirms the trouble, so its run need not wait for its own alert. The last part bridges the time
      # until PerfdRunDown fires, if such a node comes back without the run.
      - record: run:perfd_stopped:code
        expr: |
          (run:perfd_state:code or 0 * group by (run) (run:perfd_owner:info))
          and on (run) (
            ALERTS{alertname=~"PerfdRunStalled|PerfdRunDown", alertstate="firing"}
            or instance_run:perfd_lost:timestamp_seconds and on (instance) ALERTS{alertname=~"PerfdDaemonDown", alertstate="firing"}
            unless on (run) run:perfd_state:code >= 3 != 4
            unless on (run) last_over_time(run:perfd_state:code[30m]) >= 7
            or ALERTS{alertname="PerfdRunStopped"} and on (run) (
              last_over_time(run:perfd_state:code[10m]) <= 6 unless run:perfd_state:code
              or run:perfd_down:code
            )
          )

      - record: run:perfd_scraped:timestamp_seconds
        expr: |
          max by (run) (timestamp(perfd_local_devices))

      # The likely cause of each stop: the first node that went down at that time, a GPU that has just
      # broken, or ranks that are all on one node. If all daemons of a job left Prometheus together, no node
      # is to blame. With a central daemon, a dead node shows as silent ranks whose GPUs' daemon is down.
      - record: run:perfd_culprit:info
        expr: |
          label_replace(
            1 + 0 * bottomk by (run) (1,
              (
                instance_run:perfd_lost:timestamp_seconds and on (instance) up == 0
                or instance_run:perfd_lost:timestamp_seconds < on (run) group_left () max_over_time(run:perfd_scraped:timestamp_seconds[30m]) - 35
              )
              unless instance_run:perfd_lost:timestamp_seconds + 150 < on (run) group_left ()
                max_over_time(timestamp(run:perfd_state:code == 6)[30m:30s])
            )
            or on (run) topk by (run) (1, group by (run, instance) (
              run_rank_kind:perfd_located:info{kind=~"hung_rank|failed_rank", rank!=""} and on (instance) up == 0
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
            group by (run, rank, host, instance, gpu, uuid) (run_rank_kind:perfd_located:info{kind=~"hung_rank|failed_rank", rank!=""})
            and on (run) count by (run) (group by (run, rank, host, instance, gpu, uuid) (run_rank_kind:perfd_located:info{kind=~"hung_rank|failed_rank", rank!=""})) == 1
            or on (run) group by (run, host, instance) (run_rank_kind:perfd_located:info{kind=~"hung_rank|failed_rank", rank!=""})
            and on (run) count by (run) (group by (run, host, instance) (run_rank_kind:perfd_located:info{kind=~"hung_rank|failed_rank", rank!=""})) == 1,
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
              group without (alertname, alertstate, severity) (ALERTS{alertname=~"PerfdRunStopped"}) unless on (run) (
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
            Run {{ $labels.run }} {{ if eq $value 1.0 }}has failed{{ else if eq $value 4.0 }}hangs{{
            else if eq $value 0.0 }}no longer reports{{ else }}has stopped{{ end }}{{
            if eq $labels.fault "node" }}: node {{ $labels.instance }} stopped answering{{
            else if eq $labels.fault "gpu" }}: GPU {{ $labels.gpu }} on {{ $labels.instance }} has a hardware fault{{
            else if $labels.rank }}: look at rank {{ $labels.rank }} ({{ with $labels.gpu }}GPU {{ . }} on {{ $labels.instance }}{{ else }}{{ or $labels.host $labels.instance }}{{ end }}){{
            else if $labels.fault }}: look at its ranks on {{ or $labels.host $labels.instance }}{{ end }}
          description: >-
            {{ if eq $labels.fault "node" }}Check whether the node is down, or only its daemon. If the node
            is down, restart the job without it.{{ else if eq $labels.fault "gpu" }}Drain the node, and
            restart the job on other GPUs.{{ else }}{{ if not $labels.rank }}{{
            range printf `topk(5, run_rank_kind:perfd_located:info{kind=~"hung_rank|failed_rank", rank!="", run=%q})` $labels.run | query | sortByLabel "rank" }}Rank {{ .Labels.rank }}
            on {{ or .Labels.host .Labels.instance }} is a suspect. {{ end }}{{ end }}Run `perfd stacks` to see
            which rank stopped first. Read its log, and then restart the job.{{ end }}
          dashboard_url: "http://localhost:3000/d/perfd-run?var-run={{ $labels.run | urlquery }}"
          runbook_url: "http://localhost:3000/d/perfd-runbook?viewPanel=1092"

  - name: perfd-dashboards
    interval: 30s
    rules:
      # A part of the rates below.
      - record: run_phase:perfd_seconds:increase2m
        expr: |
          sum by (run, phase) (increase(perfd_local_phase_seconds_total[120s]))

      # A part of the rates below.
      - record: run_activity:perfd_seconds:increase2m
        expr: |
          sum by (run, activity) (increase(perfd_local_device_seconds_total[120s]))

      # A part of the rates below.
      - record: run:perfd_window_size:devices
        expr: |
          sum by (run) ((max_over_time(perfd_local_devices[120s]) > 0))

      # A part of the rates below.
      - record: run:perfd_hardware_flops:increase2m
        expr: |
          sum by (run) (increase(perfd_local_model_flops_total[120s]) +
          increase(perfd_local_padding_flops_total[120s]) + increase(perfd_local_recompute_flops_total[120s]))

      # A part of the rates below.
      - record: run:perfd_device_seconds:increase2m
        expr: |
          sum by (run) (increase(perfd_local_all_device_seconds_total[120s]))

      # A part of the rates below.
      - record: run_cause:perfd_pause_seconds:increase2m
        expr: |
          sum by (run, cause) (label_replace(max by (run, activity)
          (increase(perfd_local_device_seconds_total{activity=~"eval|checkpoint|other"}[120s]) / ignoring
          (activity) group_left () (max_over_time(perfd_local_devices[120s]) > 0)) * on (run) group_left ()
          run:perfd_window_size:devices, "cause", "$1", "activity", "(.+)"))

      # A part of the rates below.
      - record: run_cause:perfd_stall_seconds:increase2m
        expr: |
          label_replace(min by (run) (sum without (activity)
          (increase(perfd_local_device_seconds_total{activity=~"stalled"}[120s])) /
          (max_over_time(perfd_local_devices[120s]) > 0) and perfd_local_devices) *
          run:perfd_window_size:devices, "cause", "stalled", "", "")

      # A part of the rates below.
      - record: run_cause:perfd_transfer_seconds:increase2m
        expr: |
          label_replace(min by (run) (sum without (phase)
          (increase(perfd_local_phase_seconds_total{phase="communication"}[120s]) or
          -increase(perfd_local_waiting_seconds_total[120s]) and ignoring (phase)
          increase(perfd_local_phase_seconds_total{phase="communication"}[120s]) or
          label_replace(-increase(perfd_local_bubble_seconds_total[120s]), "phase", "bubble", "", "")) / (sum
          without (phase) (increase(perfd_local_phase_seconds_total[120s])) > 0)) * sum by (run)
          (run_phase:perfd_seconds:increase2m{phase!=""}), "cause", "communication", "", "")

      # A part of the rates below.
      - record: run:perfd_has_phases:info
        expr: |
          group by (run) (perfd_local_phase_seconds_total{phase="data"})

      # A part of the rates below.
      - record: run_cause:perfd_computing:info
        expr: |
          group by (run, cause) (label_replace(group by (run) (sum by (run)
          (increase(perfd_local_capacity_flops_total[120s])) > 0) and on (run)
          run_phase:perfd_seconds:increase2m{phase=~"forward|backward"}, "cause", "kernels", "", "") or on
          (run) label_replace(group by (run) (sum by (run) (increase(perfd_local_capacity_flops_total[120s]))
          > 0), "cause", "untimed", "", "") or on (run) label_replace(run:perfd_device_seconds:increase2m,
          "cause", "no_flops", "", ""))

      # Devices that the run holds, start-up included.
      - record: run:perfd_used:devices
        expr: |
          (run:perfd_device_seconds:increase2m) / 120

      # Model FLOP/s.
      - record: run:perfd_model:flops
        expr: |
          (sum by (run) (increase(perfd_local_model_flops_total[120s]))) / 120

      # Model FLOP/s, plus padding and recomputation.
      - record: run:perfd_hardware:flops
        expr: |
          (run:perfd_hardware_flops:increase2m) / 120

      # The peak FLOP/s that MFU and HFU are divided by.
      - record: run:perfd_capacity:flops
        expr: |
          (sum by (run) (increase(perfd_local_capacity_flops_total[120s]))) / 120

      # Devices by what they did after start-up. The cause that computes holds the FLOPs' time.
      - record: run_cause:perfd_time:devices
        expr: |
          (sum by (run, cause) (run_cause:perfd_pause_seconds:increase2m or
          run_cause:perfd_stall_seconds:increase2m or
          label_replace(run_phase:perfd_seconds:increase2m{phase!~"forward|backward|communication"} unless
          (run_phase:perfd_seconds:increase2m{phase="rest"} unless on (run)
          run_phase:perfd_seconds:increase2m{phase=~"forward|backward"}), "cause", "$1", "phase", "(.+)") or
          label_replace(run_activity:perfd_seconds:increase2m{activity=~"data"} unless on (run)
          run:perfd_has_phases:info, "cause", "$1", "activity", "(.+)") or
          run_cause:perfd_transfer_seconds:increase2m or label_replace(sum by (run)
          (increase(perfd_local_bubble_seconds_total[120s])), "cause", "bubble", "", "") or label_replace(sum
          by (run) (run_phase:perfd_seconds:increase2m{phase="communication"}) - sum by (run)
          (run_cause:perfd_transfer_seconds:increase2m or label_replace(sum by (run)
          (increase(perfd_local_bubble_seconds_total[120s])), "cause", "bubble", "", "") or (sum by (run)
          (run_cause:perfd_pause_seconds:increase2m or run_cause:perfd_stall_seconds:increase2m) - sum by
          (run) (run_activity:perfd_seconds:increase2m{activity=~"eval|checkpoint|other|stalled"}))), "cause",
          "waiting", "", "") or (sum by (run) (run_phase:perfd_seconds:increase2m{phase=~"forward|backward"})
          or sum by (run) (run_phase:perfd_seconds:increase2m{phase="rest"} or
          run_activity:perfd_seconds:increase2m{activity=~"step"} unless on (run) run:perfd_has_phases:info or
          -(sum by (run) (run_cause:perfd_pause_seconds:increase2m or
          run_cause:perfd_stall_seconds:increase2m) - sum by (run)
          (run_activity:perfd_seconds:increase2m{activity=~"eval|checkpoint|other|stalled"})) unless on (run)
          run_phase:perfd_seconds:increase2m{phase="communication"})) * on (run) group_left (cause)
          run_cause:perfd_computing:info)) / 120

      # Devices that the run holds, without start-up.
      - record: run:perfd_after_startup:devices
        expr: |
          (sum by (run) (run_phase:perfd_seconds:increase2m{phase!=""} or
          run_activity:perfd_seconds:increase2m{activity=~"step|data"} unless on (run)
          run:perfd_has_phases:info or
          run_activity:perfd_seconds:increase2m{activity=~"eval|checkpoint|other|stalled"})) / 120

      # FLOP/s by their kind. The cause that computes has minus their sum.
      - record: run_cause:perfd_work:flops
        expr: |
          (label_replace(label_replace(sum by (run) (increase(perfd_local_model_flops_total[120s])), "cause",
          "model", "", "") or label_replace(sum by (run) (increase(perfd_local_padding_flops_total[120s])),
          "cause", "padding", "", "") or label_replace(sum by (run)
          (increase(perfd_local_recompute_flops_total[120s])), "cause", "recompute", "", "") or
          -run:perfd_hardware_flops:increase2m * on (run) group_left (cause) run_cause:perfd_computing:info,
          "unit", "flops", "", "")) / 120

      # Devices whose time the run could save, by cause.
      - record: run_cause:perfd_recoverable:devices
        expr: |
          (sum by (run, cause) (run_cause:perfd_pause_seconds:increase2m and on (cause)
          label_replace(vector(1), "cause", "checkpoint", "", "") or run_cause:perfd_stall_seconds:increase2m
          or label_replace(run_phase:perfd_seconds:increase2m{phase=~"data|gc|compile"} unless
          (run_phase:perfd_seconds:increase2m{phase="rest"} unless on (run)
          run_phase:perfd_seconds:increase2m{phase=~"forward|backward"}), "cause", "$1", "phase", "(.+)") or
          label_replace(run_activity:perfd_seconds:increase2m{activity=~"data"} unless on (run)
          run:perfd_has_phases:info, "cause", "$1", "activity", "(.+)") or label_replace(sum by (run)
          (run_phase:perfd_seconds:increase2m{phase="communication"}) - sum by (run)
          (run_cause:perfd_transfer_seconds:increase2m or label_replace(sum by (run)
          (increase(perfd_local_bubble_seconds_total[120s])), "cause", "bubble", "", "") or (sum by (run)
          (run_cause:perfd_pause_seconds:increase2m or run_cause:perfd_stall_seconds:increase2m) - sum by
          (run) (run_activity:perfd_seconds:increase2m{activity=~"eval|checkpoint|other|stalled"}))), "cause",
          "waiting", "", "") or
          (label_replace(run_phase:perfd_seconds:increase2m{phase!~"forward|backward|communication|data|gc|compile"}
          unless (run_phase:perfd_seconds:increase2m{phase="rest"} unless on (run)
          run_phase:perfd_seconds:increase2m{phase=~"forward|backward"}), "cause", "$1", "phase", "(.+)") or
          run_cause:perfd_transfer_seconds:increase2m or label_replace(sum by (run)
          (increase(perfd_local_bubble_seconds_total[120s])), "cause", "bubble", "", "")) >= on (run)
          group_left () 0.2 * sum by (run) (run_phase:perfd_seconds:increase2m{phase!=""}) or
          (label_replace(sum by (run) (increase(perfd_local_padding_flops_total[120s])) /
          (run:perfd_hardware_flops:increase2m > 0), "cause", "padding", "", "") or (1 -
          ((run:perfd_hardware_flops:increase2m * sum by (run) ((max_over_time(perfd_local_devices[120s]) >
          0)) / sum by (run) (max_over_time(perfd_local_peak_flops_per_second[120s])) > 0) / ((sum by (run)
          (run_phase:perfd_seconds:increase2m{phase=~"forward|backward"}) or sum by (run)
          (run_phase:perfd_seconds:increase2m{phase="rest"} or
          run_activity:perfd_seconds:increase2m{activity=~"step"} unless on (run) run:perfd_has_phases:info))
          > 0) < 0.2) / 0.4) * (1 - sum by (run) (increase(perfd_local_padding_flops_total[120s])) /
          (run:perfd_hardware_flops:increase2m > 0)) * on (run) group_left (cause)
          run_cause:perfd_computing:info) * on (run) group_left () (sum by (run)
          (run_phase:perfd_seconds:increase2m{phase=~"forward|backward"}) or sum by (run)
          (run_phase:perfd_seconds:increase2m{phase="rest"} or
          run_activity:perfd_seconds:increase2m{activity=~"step"} unless on (run)
          run:perfd_has_phases:info)))) / 120

      # Devices by activity.
      - record: run_cause:perfd_activity:devices
        expr: |
          (sum by (run, cause) (run_cause:perfd_pause_seconds:increase2m or
          run_cause:perfd_stall_seconds:increase2m or
          label_replace(run_activity:perfd_seconds:increase2m{activity=~"step|data|startup"}, "cause", "$1",
          "activity", "(.+)") or label_replace(-(sum by (run) (run_cause:perfd_pause_seconds:increase2m or
          run_cause:perfd_stall_seconds:increase2m) - sum by (run)
          (run_activity:perfd_seconds:increase2m{activity=~"eval|checkpoint|other|stalled"})), "cause",
          "step", "", ""))) / 120

      # Devices by the phase of the step.
      - record: run_phase:perfd_time:devices
        expr: |
          (run_phase:perfd_seconds:increase2m{phase!=""}) / 120

      # The daemons of each run's last attempt.
      - record: instance_run:perfd_last_attempt:timestamp_seconds
        expr: |
          last_over_time(perfd_run_start_time_seconds[10m]) >= on (run) group_left () max by (run)
          (last_over_time(perfd_run_start_time_seconds[10m])) - 60

      # The daemon that knows of the most pauses in the last attempt.
      - record: instance_run:perfd_most_pauses:ratio
        expr: |
          topk by (run) (1, sum by (run, instance)
          (last_over_time(perfd_run_peak_share_ratio{use=~"eval|checkpoint|other"}[10m]) and on (run,
          instance) instance_run:perfd_last_attempt:timestamp_seconds))

      # The same since the run's first start, if a daemon knows that time.
      - record: instance_run:perfd_most_pauses:seconds
        expr: |
          topk by (run) (1, sum by (run, instance)
          (last_over_time(perfd_run_lifetime_seconds{activity=~"eval|checkpoint|other"}[10m]) and on (run,
          instance) (last_over_time(perfd_run_goodput_known[10m]) == 1 and
          instance_run:perfd_last_attempt:timestamp_seconds)))

      # Each daemon's share of the devices.
      - record: instance_run:perfd_share:ratio
        expr: |
          (max_over_time(perfd_local_devices[10m]) / max_over_time(perfd_run_world_devices[10m]) > 0)

      # The same, if its ranks have loaded a state.
      - record: instance_run:perfd_resumed:ratio
        expr: |
          (instance_run:perfd_share:ratio and (last_over_time(perfd_run_goodput_known[10m]) == 1 and
          instance_run:perfd_last_attempt:timestamp_seconds) and last_over_time(perfd_run_restarts[10m]) > 0)

      # The state in which the run has ended, or 0 if it has not.
      - record: run:perfd_ending:code
        expr: |
          (min by (run) ((1 * (last_over_time(perfd_run_state{state="failed"}[10m]) == 1) or 7 *
          (last_over_time(perfd_run_state{state="exited"}[10m]) == 1) or 8 *
          (last_over_time(perfd_run_state{state="finished"}[10m]) == 1) or 9 *
          (last_over_time(perfd_run_state{state="cancelled"}[10m]) == 1)) and ignoring (state)
          instance_run:perfd_last_attempt:timestamp_seconds) or 0 * group by (run)
          (last_over_time(perfd_run_start_time_seconds[10m]))) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # The goodput, or -1 if it is unknown. Otherwise an earlier attempt's would stay in view.
      - record: run:perfd_last_goodput:ratio
        expr: |
          (max by (run) (last_over_time(perfd_run_goodput_ratio[10m]) and on (run, instance)
          instance_run:perfd_most_pauses:seconds) or -group by (run)
          (last_over_time(perfd_run_start_time_seconds[10m]))) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # The time behind the goodput.
      - record: run_activity:perfd_lifetime:seconds
        expr: |
          (max by (run, activity) (last_over_time(perfd_run_lifetime_seconds[10m]) and on (run, instance)
          instance_run:perfd_most_pauses:seconds)) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # perfd_run_overall_tokens_per_second, from that daemon.
      - record: run:perfd_mean_tokens:per_second
        expr: |
          (max by (run) (last_over_time(perfd_run_overall_tokens_per_second[10m]) and on (run, instance)
          instance_run:perfd_most_pauses:ratio) or avg by (run)
          (last_over_time(perfd_run_overall_tokens_per_second[10m]))) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # perfd_run_overall_tokens_per_second_without_checkpoints, from that daemon.
      - record: run:perfd_mean_tokens_without_checkpoints:per_second
        expr: |
          (max by (run) (last_over_time(perfd_run_overall_tokens_per_second_without_checkpoints[10m]) and on
          (run, instance) instance_run:perfd_most_pauses:ratio) or avg by (run)
          (last_over_time(perfd_run_overall_tokens_per_second_without_checkpoints[10m]))) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # perfd_run_update_mfu_ratio, from that daemon.
      - record: run:perfd_update_mfu:ratio
        expr: |
          (max by (run) (last_over_time(perfd_run_update_mfu_ratio[10m]) and on (run, instance)
          instance_run:perfd_most_pauses:ratio) or avg by (run)
          (last_over_time(perfd_run_update_mfu_ratio[10m]))) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # The tokens of the whole run.
      - record: run:perfd_trained:tokens
        expr: |
          (sum by (run) (last_over_time(perfd_run_trained_tokens[10m]) * instance_run:perfd_resumed:ratio) /
          sum by (run) (instance_run:perfd_resumed:ratio) or sum by (run)
          (last_over_time(perfd_run_trained_tokens[10m]) * instance_run:perfd_share:ratio) / clamp_max(sum by
          (run) (instance_run:perfd_share:ratio), 1)) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # 1 if those include the earlier attempts, because the ranks have loaded a state.
      - record: run:perfd_trained_resumed:bool
        expr: |
          (group by (run) (instance_run:perfd_resumed:ratio) or 0 * group by (run)
          (last_over_time(perfd_run_start_time_seconds[10m]))) and on (run)
          last_over_time(perfd_run_start_time_seconds[2m])

      # The state, if it is failed, silent or stalled. A long step after a pause is left out.
      - record: run:perfd_trouble:code
        expr: |
          run:perfd_state:code <= 4 != 3 unless on (run) (run:perfd_state:code == 4 and on (run)
          (perfd_run_state{state="running"} == 1 and ignoring (state)
          max_over_time(perfd_run_state{state="paused"}[30m]) == 1))

      # Each finding of a run, with its place.
      - record: run_kind_node:perfd_finding:info
        expr: |
          group by (run, kind, rank, node, gpu) (label_replace(run_rank_kind:perfd_located:info{gpu!=""}
          unless on (run, instance) instance_run:perfd_lost:timestamp_seconds, "node", "$1", "instance",
          "(.+)") or on (run, rank, kind) label_replace(label_replace(run_rank_kind:perfd_located:info unless
          on (run, instance) instance_run:perfd_lost:timestamp_seconds, "node", "$1", "instance", "(.+)"),
          "node", "$1", "host", "(.+)") or label_replace(run:perfd_coverage:ratio > 1, "kind",
          "duplicate_rank", "", "")) unless on (kind, rank) (label_replace(vector(1), "kind", "hung_rank", "",
          "") or label_replace(vector(1), "kind", "failed_rank", "", ""))

      # Lost nodes, broken GPUs and stops. `kind` may be an alert's name or a state's code.
      - record: run_kind_node:perfd_outage:info
        expr: |
          group by (run, kind, rank, node, gpu)
          (label_replace(label_replace(instance_run:perfd_lost:timestamp_seconds and on (instance) up == 0 or
          instance_run:perfd_lost:timestamp_seconds and on (run) perfd_local_devices, "node", "$1",
          "instance", "(.+)"), "kind", "lost_node", "", "") or label_replace(label_replace(topk by (uuid,
          problem) (1, instance_gpu_problem:perfd_gpu:info unless on (problem) label_replace(vector(1),
          "problem", "PerfdGpuThermalThrottling", "", "")) * on (uuid) group_left (run) topk by (uuid) (1,
          last_over_time(perfd_local_gpu_info[3m])), "node", "$1", "instance", "(.+)"), "kind", "$1",
          "problem", "(.+)") or label_replace(run:perfd_coverage:ratio > 0 < 1 unless on (run)
          perfd_local_ended_devices > 0 unless on (run) instance_run:perfd_lost:timestamp_seconds, "kind",
          "ranks_missing", "", "") or count_values by (run) ("kind", run:perfd_trouble:code))

      # The kinds of findings that each live run has.
      - record: run_kind:perfd_problem:info
        expr: |
          group by (run, kind) (run_rank_kind:perfd_finding:info or label_replace(run:perfd_coverage:ratio >
          1, "kind", "duplicate_rank", "", "") or label_replace(run:perfd_coverage:ratio > 0 < 1 unless on
          (run) perfd_local_ended_devices > 0, "kind", "ranks_missing", "", ""))

      # The number of findings that name a rank.
      - record: run_rank:perfd_findings:count
        expr: |
          count by (run, rank) (run_rank_kind:perfd_suspect:info{rank!=""})

      # The avg of perfd_gpu_utilization_ratio over the run's GPUs.
      - record: run:perfd_gpu_utilization:ratio
        expr: |
          avg by (run) (perfd_local_gpu_info * on (uuid) group_left () max by (uuid)
          (perfd_gpu_utilization_ratio))

      # The avg of perfd_gpu_estimated_flops_utilization_ratio over the run's GPUs.
      - record: run:perfd_gpu_estimate:ratio
        expr: |
          avg by (run) (perfd_local_gpu_info * on (uuid) group_left () max by (uuid)
          (perfd_gpu_estimated_flops_utilization_ratio))

      # The min of perfd_gpu_sm_clock_hertz over the run's GPUs.
      - record: run:perfd_lowest_clock:hertz
        expr: |
          min by (run) (perfd_local_gpu_info * on (uuid) group_left () max by (uuid)
          (perfd_gpu_sm_clock_hertz))

      # The max of perfd_gpu_temperature_celsius over the run's GPUs.
      - record: run:perfd_highest_temperature:celsius
        expr: |
          max by (run) (perfd_local_gpu_info * on (uuid) group_left () max by (uuid)
          (perfd_gpu_temperature_celsius))

      # The peak of one device.
      - record: run_device:perfd_peak:flops
        expr: |
          max by (run, device, precision, peak_source) (perfd_run_info{peak_source!="unknown"} * ignoring
          (device, precision, peak_source, attention, flops_source) group_left ()
          (perfd_local_peak_flops_per_second / (perfd_local_devices > 0)))

      # Devices whose ranks are live.
      - record: run:perfd_live:devices
        expr: |
          sum by (run) (perfd_local_devices)

      # Devices whose ranks are making steps.
      - record: run:perfd_training:devices
        expr: |
          sum by (run) (perfd_local_devices * ignoring (state) perfd_run_state{state="running"})

      # The most memory that one rank has.
      - record: run_kind:perfd_fullest_memory:bytes
        expr: |
          max by (run, kind) (perfd_rank_memory_bytes)

      # Each stage's rate on its slowest rank.
      - record: run_stage:perfd_slowest_items:per_second
        expr: |
          min by (run, stage) (perfd_stage_items_per_second)

      # Each stage's progress on the rank that is furthest behind.
      - record: run_stage:perfd_least_progress:ratio
        expr: |
          min by (run, stage) (perfd_stage_progress_ratio)

      # GPUs that answer.
      - record: cluster:perfd_gpus_up:count
        expr: |
          sum(max by (uuid) (perfd_gpu_up))
