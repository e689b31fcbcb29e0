# One of several Prometheus shards, for more GPUs than one Prometheus can scrape. Each shard scrapes
# a part of the nodes, and all write to one VictoriaMetrics.
#
# 1. Start each shard with a copy of this file. Set the number of shards, and this shard's number.
#    Load no rules on a shard. It sees only a part of a run, and would report the other ranks as
#    missing.
#    Do not give the shards an external label of their own. With such a label, a run's alerts keep
#    only its standard labels: `team`, `project` and those that perfd finds.
#
# 2. Evaluate the rules on VictoriaMetrics:
#
#      victoria-metrics -search.latencyOffset=1s
#      vmalert -rule=/etc/perfd/rules/perfd.yaml -notifier.url=http://alertmanager:9093 \
#        -datasource.url=http://victoriametrics:8428 -remoteWrite.url=http://victoriametrics:8428
#
#    By default, VictoriaMetrics hides the last 30 s from queries. Rules that read other rules would
#    then fall further behind, so -search.latencyOffset shortens that time.
#
# 3. Point Grafana at VictoriaMetrics.
global:
  scrape_interval: 15s
scrape_configs:
  - job_name: perfd
    file_sd_configs:
      - files: [targets/*.yaml] # all daemons, the same on every shard
    relabel_configs:
      # `modulus` is the number of shards, and `regex` is this shard's number, from 0.
      - { source_labels: [__address__], action: hashmod, modulus: 2, target_label: __tmp_shard }
      - { source_labels: [__tmp_shard], action: keep, regex: "0" }
remote_write:
  - url: http://victoriametrics:8428/api/v1/write
