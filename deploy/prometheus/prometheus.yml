# For daemons started with --web.listen-address :9877.
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: gpuprof
    scrape_interval: 15s
    static_configs:
      - targets: ["node01:9877", "node02:9877"]
    # For thousands of ranks: one rank's histogram says as much as all, since they step together.
    # metric_relabel_configs:
    #   - source_labels: [__name__, rank]
    #     regex: gpuprof_step_duration_seconds_bucket;[1-9].*
    #     action: drop
