global:
  scrape_interval: 5s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: torchkiln
    static_configs:
      - targets: ["127.0.0.1:8000"]  # one for each --metrics-port
