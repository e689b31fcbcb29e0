global:
  scrape_interval: 15s
rule_files:
  - rules/*.yaml
scrape_configs:
  - job_name: perfd
    file_sd_configs:
      - files: [targets/*.yaml]
