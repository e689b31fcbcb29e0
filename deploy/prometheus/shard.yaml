# One of several Prometheus shards. Each scrapes a part of the nodes, and writes to one
# VictoriaMetrics. Load no rules here: a shard sees only a part of a run.
# See docs/performance.md.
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
