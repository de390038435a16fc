# Scrapes a site whose state directory is /var/lib/clearline/state. Run Prometheus as the
# site's user, since only that user may read the two files. docs/tasks/monitoring.md has the rest.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: clearline
    # Ray keeps the addresses of its nodes here. On a cluster the file is in the head's /tmp/ray.
    file_sd_configs:
      - files: [/var/lib/clearline/state/ray/prom_metrics_service_discovery.json]
    authorization:
      credentials_file: /var/lib/clearline/state/ray/token
    relabel_configs:
      # Ray also lists the fixed ports of its autoscaler and its dashboard. They have none of the
      # site's metrics, and on a machine with several Rays they may belong to another.
      - source_labels: [__address__]
        regex: ".*:(44217|44227)"
        action: drop
