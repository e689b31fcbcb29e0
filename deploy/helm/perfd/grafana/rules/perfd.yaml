# Generated from tools/rules/template.yaml by `make dashboards`.
# Prometheus rules for perfd. The alerts use the recorded series, and all are in one group so that
# they see them fresh. docs/alerts.md says what to do about each alert.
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

      # Above 1, two jobs share the name, or a daemon is scraped twice.
      - record: run:perfd_coverage:ratio
        expr: |
          sum by (run) (perfd_local_devices) / run:perfd_world:devices

      # Each daemon rates its own ranks, so its weight is their peak. One without a rate has none.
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

      # Present while every device of the run is on a daemon that sees no trouble.
      - record: run:perfd_whole:info
        expr: |
          group by (run) (
            sum by (run) (
              (perfd_local_devices + perfd_local_ended_devices or perfd_local_devices)
              unless ignoring (state) perfd_run_state{state=~"failed|silent|stalled"} == 1
            ) >= run:perfd_world:devices
          )

      # A daemon whose trouble is an earlier attempt's: the run is whole on daemons that came later.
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

      # The state, but only when it says whether the run lives. Once a failed rank has expired, the
      # peers that stalled or exited after it must not pass for a recovery. Nor must a new start.
      - record: run:perfd_decisive_state:code
        expr: |
          (run:perfd_state:code <= 2 unless run:perfd_silent_together:info)
          or run:perfd_state:code == 6
          or (run:perfd_state:code >= 7 and run:perfd_whole:info)

      # A pause that one node marks is a stall or a long step on the others. So pauses are those of
      # the daemon with the most, stalls those that all see, and the rest is a mean by peak.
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

      # To a daemon, a wait for a slower rank on another node looks like communication. So that is
      # the least that any daemon has, and waiting is what the other causes leave.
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

      # The lowest is that of the daemon that knows of every pause.
      - record: run:perfd_goodput:ratio
        expr: |
          min by (run) (perfd_run_goodput_ratio and perfd_local_devices > 0)
          unless run:perfd_coverage:ratio > 1

      # The next rules compare each rank with the whole run, since a node that is slow throughout
      # looks even to its own daemon. The peers' level is a quartile, so that half may be slow.
      # A rank is not slow if it only waits for a peer's loader, or has much longer sequences.
      - record: run_rank:perfd_slow_device:ratio
        expr: |
          (
            max by (run, rank) (perfd_rank_compute_seconds_per_flop)
              / on (run) group_left () quantile by (run) (0.25, perfd_rank_compute_seconds_per_flop)
          ) >= 1.15
          and max by (run, rank) (
            perfd_rank_compute_ratio + perfd_rank_data_ratio or perfd_rank_compute_ratio
          ) - on (run) group_left () quantile by (run) (
            0.25, perfd_rank_compute_ratio + perfd_rank_data_ratio or perfd_rank_compute_ratio
          ) >= 0.02
          unless (
            max by (run, rank) (perfd_rank_compute_seconds_per_flop ^ 2 / perfd_rank_step_flops)
            < on (run) group_left () (
              quantile by (run) (0.25, perfd_rank_compute_seconds_per_flop) ^ 2
              / quantile by (run) (0.25, perfd_rank_step_flops)
            )
          )

      - record: run_rank:perfd_host:ratio
        expr: |
          sum by (run, rank) (rate(perfd_rank_phase_seconds_total{phase=~"gc|optimizer|rest"}[10m]))
          and on (run, rank) perfd_rank_compute_ratio

      - record: run_rank:perfd_communication:ratio
        expr: |
          sum by (run, rank) (rate(perfd_rank_phase_seconds_total{phase="communication"}[10m]))

      # Its peers must really wait for it.
      - record: run_rank:perfd_slow_host:ratio
        expr: |
          run_rank:perfd_host:ratio >= on (run) group_left () (
            quantile by (run) (0.25, run_rank:perfd_host:ratio)
            + clamp_min(quantile by (run) (0.25, run_rank:perfd_host:ratio) / 2, 0.1)
          )
          and run_rank:perfd_communication:ratio <= on (run) group_left () (
            quantile by (run) (0.75, run_rank:perfd_communication:ratio) - 0.1 / 2
          )

      - record: run_rank:perfd_slow_input:ratio
        expr: |
          max by (run, rank) (perfd_rank_data_ratio)
          >= on (run) group_left () (
            quantile by (run) (0.25, perfd_rank_data_ratio)
            + clamp_min(quantile by (run) (0.25, perfd_rank_data_ratio), 0.1)
          )

      # Beyond what the ranks' varying batches give by chance, and not on a faster device.
      - record: run_rank:perfd_imbalance:ratio
        expr: |
          (
            max by (run, rank) (perfd_rank_step_flops)
              / on (run) group_left () quantile by (run) (0.25, perfd_rank_step_flops)
          ) >= on (run) group_left () clamp_min(
            exp(7 * quantile by (run) (0.75, perfd_rank_step_flops_error_ratio)), 1.15
          )
          unless on (run) max by (run) (perfd_local_peak_flops_per_second / (perfd_local_devices > 0))
            > 1.05 * min by (run) (perfd_local_peak_flops_per_second / (perfd_local_devices > 0))

      # By UUID, since one daemon may hear the rank and another read its GPU.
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

      # In a stall, the ranks that are gone or silent. Failing those, a minority that is behind.
      # A node that the run went on without is no cause.
      - record: run_rank:perfd_hung:info
        expr: |
          (
            group by (run, rank) (
              (
                last_over_time(perfd_rank_step[30m])
                unless on (run, rank) (perfd_rank_step and on (run, instance) perfd_local_devices > 0)
                unless on (run, instance) (
                  time() - max_over_time(timestamp(perfd_local_devices > 0)[30m:1m]) - 150
                  > on (run) group_left () min by (run) (perfd_rank_last_step_age_seconds)
                )
              )
              and on (run) run:perfd_coverage:ratio < 1
              unless on (run) max_over_time(perfd_local_ended_devices[30m]) > 0
            )
            or on (run) group by (run, rank) (
              (perfd_rank_step == on (run) group_left () min by (run) (perfd_rank_step))
              and on (run) 2 * count by (run) (
                perfd_rank_step == on (run) group_left () min by (run) (perfd_rank_step)
              ) <= count by (run) (perfd_rank_step)
            )
          )
          and on (run) (perfd_run_state{state="stalled"} == 1)
          unless on (run) perfd_run_state{state=~"running|paused|failed"} == 1

      # Every finding of a live run: those of its daemons, and those that take all of them.
      # To its own daemon, one node's slow loaders look like the whole run's.
      - record: run_rank_kind:perfd_finding:info
        expr: |
          group by (run, rank, kind) (
            (
              perfd_run_finding and ignoring (kind, rank) perfd_local_devices > 0
              unless (
                perfd_run_finding{kind="slow_input", rank=""}
                and on (run) quantile by (run) (0.25, perfd_rank_data_ratio) < 0.1
              )
              unless (perfd_run_finding{kind="bottleneck"} unless on (run) run_cause:perfd_bottleneck:ratio)
            )
            or label_replace(run_rank:perfd_slow_device:ratio, "kind", "slow_device", "", "")
            or label_replace(run_rank:perfd_slow_host:ratio, "kind", "slow_host", "", "")
            or label_replace(run_rank:perfd_slow_input:ratio, "kind", "slow_input", "", "")
            or label_replace(run_rank:perfd_imbalance:ratio, "kind", "imbalance", "", "")
            or label_replace(run_rank:perfd_throttled:ratio, "kind", "throttled", "", "")
            or label_replace(run_rank:perfd_hung:info, "kind", "hung_rank", "", "")
          )

      # After a pause that one node marked, the other nodes read stalled until the next step ends.
      # They do so too while one node prepares the data.
      - alert: PerfdRunStalled
        expr: |
          run:perfd_state:code == 4
          unless on (run) (
            perfd_run_state{state="running"} == 1
            and ignoring (state) max_over_time(perfd_run_state{state="paused"}[30m]) == 1
          )
          unless on (run) (
            perfd_run_state{state="starting"} == 1
            and on (run, instance) max_over_time(perfd_stage_items_per_second[30m]) > 0
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has stopped stepping"
          description: >-
            Its processes are alive and hold their GPUs, but report no step. Look at its ranks for
            one that is a step behind, and at their stacks.

      # The second half is a run whose series vanished in mid-flight, as when its only node dies.
      # It waits five minutes more, for a daemon that is only restarting. A daemon that is cancelled
      # with its job may show that for one scrape, which can fall between two evaluations.
      - alert: PerfdRunDown
        expr: |
          last_over_time(run:perfd_decisive_state:code[1h]) <= 2
          or (
            last_over_time(run:perfd_state:code[1h]) > 2 <= 6
            unless last_over_time(run:perfd_state:code[5m])
            unless on (run) (
              last_over_time(perfd_run_state{state="cancelled"}[1h]) == 1
              and ignoring (state) last_over_time(perfd_run_start_time_seconds[1h])
                >= on (run) group_left () max by (run) (last_over_time(perfd_run_start_time_seconds[1h])) - 60
            )
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has {{ if eq $value 1.0 }}failed{{ else }}gone silent{{ end }}"
          description: >-
            A process failed, some ranks died before the others, or a node is lost. This clears when
            the run steps again under the same name, or an hour after its last series.

      - alert: PerfdRunSilent
        expr: |
          run:perfd_silent_together:info
          and min by (run) (perfd_local_snapshot_age_seconds) < 300
          unless on (run) ALERTS{alertname="PerfdRunDown"}
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "All ranks of run {{ $labels.run }} have stopped together"
          description: >-
            The job was cancelled or killed. If nobody cancelled it, read its log. This clears five
            minutes after the run stopped. Under `perfd run`, a cancel raises no alert.

      # A quick restart hides the failure between two scrapes. The start time also moves, by
      # seconds, as ranks come and go.
      - alert: PerfdRunRestarting
        expr: |
          group by (run) (
            changes(perfd_run_start_time_seconds[15m]) >= 3
            and delta(perfd_run_start_time_seconds[15m]) > 60
            and perfd_local_ended_devices == 0
          )
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} keeps restarting"
          description: >-
            It has started over three times in 15 minutes. Read the log of an attempt that failed.

      # Ranks that have ended well are not missing, nor are they once they expire during a last save.
      - alert: PerfdRanksMissing
        expr: |
          run:perfd_coverage:ratio < 1
          and (run:perfd_state:code >= 3 <= 6)
          unless run:perfd_whole:info
          unless (
            run:perfd_state:code == 3
            and on (run) max_over_time(perfd_local_ended_devices[1h]) > 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of run {{ $labels.run }} is heard"
          description: >-
            Its figures are scaled from the ranks that are heard. A node has died; or its daemon is
            down, is not scraped or refuses the trainer; or only some ranks call report().

      - alert: PerfdDuplicateRun
        expr: |
          group by (run) (
            (perfd_run_finding{kind="duplicate_rank"} and ignoring (kind, rank) perfd_local_devices > 0)
            or run:perfd_coverage:ratio > 1
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Two jobs report as run {{ $labels.run }}"
          description: >-
            Its rates are withheld. Give each job its own PERFD_RUN, or end the processes that an
            earlier attempt left behind. A daemon that is scraped twice looks the same.

      # The best of ten minutes spent mostly running, so that neither a save nor a hang counts.
      # A usual MFU above 1 was a miscount, and to fall from it is no drop.
      - alert: PerfdMfuDrop
        expr: |
          max_over_time(run:perfd_mfu:ratio[10m])
            / (quantile_over_time(0.75, run:perfd_mfu:ratio[6h] offset 10m) > 0 <= 1) < 0.8
          and quantile_over_time(0.5, run:perfd_state:code[10m]) == 6
          and run:perfd_mfu:ratio
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} is at {{ $value | humanizePercentage }} of its usual MFU"
          description: >-
            It has been slower for ten minutes. Look for a hot or slow GPU, a slow loader, or a change
            in the batches.

      # It comes with the alert of the stall, and says where to look.
      - alert: PerfdRankHung
        expr: |
          group by (run, rank) (run_rank_kind:perfd_finding:info{kind="hung_rank", rank!=""})
          and on (run) ALERTS{alertname=~"PerfdRunStalled|PerfdRunDown", alertstate="firing"}
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} holds up run {{ $labels.run }}"
          description: >-
            It stopped first or fell silent. Take its stack, and read its node's kernel log.

      - alert: PerfdSlowDevice
        expr: |
          group by (run, rank) (run_rank_kind:perfd_finding:info{kind="slow_device"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} computes slower than its peers"
          description: >-
            It takes more time for each FLOP, and every rank waits for it. Check its GPU's clocks and
            power limit, or replace its node.

      - alert: PerfdSlowHost
        expr: |
          group by (run, rank) (run_rank_kind:perfd_finding:info{kind="slow_host"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The host of rank {{ $labels.rank }} holds up run {{ $labels.run }}"
          description: >-
            This rank spends more time than its peers in garbage collection, the optimizer or its own
            code. Look at its phases, and at its node's CPUs.

      # A bottleneck is a chance to save money, and no outage.
      - alert: PerfdBottleneck
        expr: |
          run_cause:perfd_bottleneck:ratio
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "Run {{ $labels.run }} spends {{ $value | humanizePercentage }} of its step time on {{ $labels.cause }}"
          description: >-
            The finding in `perfd top` gives the MFU without this cause, and the usual fix.

      - alert: PerfdSlowInput
        expr: |
          group by (run, rank) (run_rank_kind:perfd_finding:info{kind="slow_input"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ with $labels.rank }}Rank {{ . }} of run{{ else }}Run{{ end }} {{ $labels.run }} waits for data"
          description: >-
            For a tenth of its time or more. Check its loader's workers, its shard and its storage.

      - alert: PerfdImbalance
        expr: |
          group by (run, rank) (run_rank_kind:perfd_finding:info{kind="imbalance"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} is given more work than its peers"
          description: >-
            They wait for it at every step. Shuffle across shards, or balance the batches by length.

      # Heat has an alert of its own.
      - alert: PerfdRankThrottled
        expr: |
          group by (run, rank) (run_rank_kind:perfd_finding:info{kind="throttled"})
          unless on (run, rank) (
            perfd_rank_info and on (uuid) ALERTS{alertname="PerfdGpuThermalThrottling"}
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The GPU of rank {{ $labels.rank }} of run {{ $labels.run }} is throttled"
          description: >-
            Its hardware holds its clocks down. Check its power supply, or move the run off its node.

      # For what PerfdMfuDrop does not see: a smaller or slower fall, or a run without an MFU.
      - alert: PerfdSlowdown
        expr: |
          group by (run) (run_rank_kind:perfd_finding:info{kind="slowdown"})
          unless on (run) ALERTS{alertname="PerfdMfuDrop"}
        for: 11m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} is slower than it was"
          description: >-
            Outside its pauses, it does clearly less than at its earlier pace. Look at its other
            findings, and at its memory.

      - alert: PerfdStageSlowdown
        expr: |
          group by (run, rank) (run_rank_kind:perfd_finding:info{kind="stage_slowdown"})
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of run {{ $labels.run }} prepares its data ever more slowly"
          description: >-
            A stage such as tokenizing is at half its earlier rate or less. Look at its memory.

      - alert: PerfdUnknownPeak
        expr: |
          group by (run) (
            perfd_run_finding{kind="unknown_peak"} and ignoring (kind, rank) perfd_local_devices > 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} has a device whose peak is unknown"
          description: >-
            Its daemon gives no MFU. Add the device and precision to the daemon's --peaks file, or
            set PERFD_PEAK_TFLOPS in the trainer.

      - alert: PerfdImplausibleMfu
        expr: |
          group by (run) (
            perfd_run_finding{kind="implausible_mfu"} and ignoring (kind, rank) perfd_local_devices > 0
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Run {{ $labels.run }} claims more FLOPs than its peak"
          description: >-
            Its counts or its peak are wrong. Check cumulative, shared_by, scope, devices and
            precision in the trainer.

      # Under a job of any name, if it has answered as perfd within the last hour.
      - alert: PerfdDaemonDown
        expr: |
          up{job=~".*perfd.*"} == 0
          or (up == 0 and ignoring (version) last_over_time(perfd_build_info[1h]))
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "perfd on {{ $labels.instance }} does not answer"
          description: >-
            Training goes on, but this node's ranks and GPUs are not seen. Check the node, then the
            daemon's log.

      # A machine that never had a driver does not alert.
      - alert: PerfdNvmlStuck
        expr: |
          perfd_nvml_up == 0
          and (perfd_nvml_poll_age_seconds > 60 or max_over_time(perfd_nvml_up[6h]) == 1)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "NVML on {{ $labels.instance }} is stuck or failing"
          description: >-
            There are no GPU readings. The daemon's /healthz has the cause. Try nvidia-smi, and look
            for Xid errors in the kernel's log.

      # The second half is a GPU that the driver no longer counts. One that was replaced leaves
      # no index unused.
      - alert: PerfdGpuLost
        expr: |
          perfd_gpu_up == 0
          or (
            (last_over_time(perfd_gpu_up{uuid!=""}[1h]) unless on (uuid) perfd_gpu_up)
            and ignoring (gpu, uuid) (last_over_time(perfd_gpu_up[1h]) unless ignoring (uuid) perfd_gpu_up)
            and ignoring (gpu, uuid) perfd_nvml_up == 1
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is lost"
          description: >-
            It no longer answers the driver. Drain the node, and look for Xid errors in the kernel's
            log.

      # The flag comes and goes while a GPU sits at its limit.
      - alert: PerfdGpuThermalThrottling
        expr: |
          max without (reason) (
            avg_over_time(perfd_gpu_throttled{reason=~"sw_thermal|hw_thermal"}[5m])
          ) > 0.3
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is slowed by heat"
          description: >-
            Every rank of its run waits for it. Check its cooling, or move the run off this node.

      # By the time of the latest: increase() misses the event that a counter appears with.
      - alert: PerfdGpuXid
        expr: |
          time() - perfd_gpu_xid_last_seen_timestamp_seconds{kind="hardware"} < 900
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} had Xid {{ $labels.xid }}"
          description: >-
            This code is a fault of the hardware. Drain the node, and read its kernel's log.

      # The count goes back to 0 with the reset that it calls for.
      - alert: PerfdGpuEccErrors
        expr: |
          perfd_gpu_ecc_errors_total{kind="uncorrected"} > 0
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} has uncorrectable memory errors"
          description: >-
            What it computed since may be wrong. Go back to a checkpoint, and reset the GPU.

      - alert: PerfdGpuRemapPending
        expr: |
          perfd_gpu_remap_pending == 1 or perfd_gpu_page_retirement_pending == 1
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} needs a reset"
          description: >-
            Replacing a bad part of its memory waits for it. Drain the node, stop perfd, and reset it.

      - alert: PerfdGpuRemapFailed
        expr: |
          perfd_gpu_remap_failed == 1
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} could not remap a bad row"
          description: >-
            Its memory cannot be repaired. Take it out of service.
