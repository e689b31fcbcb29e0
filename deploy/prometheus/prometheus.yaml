global:
  scrape_interval: 15s
rule_files:
  - rules/*.yaml
alerting:
  alertmanagers:
    - static_configs: [{ targets: ["alertmanager:9093"] }]
scrape_configs:
  - job_name: perfd
    file_sd_configs:
      - files: [targets/*.yaml]
