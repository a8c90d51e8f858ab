# Run Prometheus on the head: prometheus --config.file=configs/monitoring/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The whole cluster's figures, as lockstep:*. List one HTTP door for each server.
  - job_name: lockstep
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # Leave these two lines out for a server with no key, or with --public-metrics.
    authorization:
      credentials_file: /etc/prometheus/lockstep-api-key

  # Ray's own figures from every node, and ours again as ray_lockstep_*. Ray keeps this list.
  - job_name: ray
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]
    # A copy of ~/.ray/auth_token. Leave these two lines out for a Ray with no token.
    authorization:
      credentials_file: /etc/prometheus/ray-token
