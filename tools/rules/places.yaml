<% set start = "max by (run, instance) (perfd_run_start_time_seconds)" %>
<% set newest = "perfd_run_labels and on (run, instance) %s >= on (run) group_left () max by (run) (perfd_run_start_time_seconds) - 60" % start %>
<% set shared = "group without (%s) (\n        %s\n      )" % (target_labels, newest) %>
# The labels of each run's newest attempt. The value is the time, so that a query can pick the latest.
# PromQL cannot keep labels by prefix. So this drops the usual labels of a target, and if the run's
# daemons still differ, it keeps only the usual labels of an owner.
- record: run:perfd_labels:timestamp_seconds
  expr: |
    time() * (
      @{shared}
      and on (run) count by (run) (@{shared}) == 1
      or on (run) 1 + 0 * topk by (run) (1, max by (run, @{owner_labels}) (
        perfd_run_labels * on (run, instance) group_left () @{start}
      ))
      or on (run) group by (run) (perfd_run_start_time_seconds)
    )

# New labels would make a new alert. So a run keeps its labels while it is stalled or down.
- record: run:perfd_owner:info
  expr: |
    topk by (run) (1, @{earlier("PerfdRunStalled|PerfdRunDown")})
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
