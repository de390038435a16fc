# docs/tasks/monitoring.md says what to do about each. Ray adds labels that change with every
# restart, so each rule keeps only its own.
groups:
  - name: clearline
    rules:
      - alert: ClearlineSiteGone
        expr: >-
          max by (site) (max_over_time(ray_clearline_ready[1d]))
          unless max by (site) (ray_clearline_ready)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} has stopped reporting"

      - alert: ClearlineNotReady
        expr: max by (site) (ray_clearline_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} is not ready; `clearline status` says why"

      # The site has already waited out restarts, and the severity is the alarm's own.
      - alert: ClearlineAlarm
        expr: max by (site, type, route, severity) (ray_clearline_alarm) > 0
        annotations:
          summary: "{{ $labels.site }} {{ $labels.route }}: {{ $labels.type }}"

      - alert: ClearlineJobsFailing
        expr: >-
          sum by (site) (rate(ray_clearline_jobs_failed_total[10m]))
          / (sum by (site) (rate(ray_clearline_jobs_failed_total[10m]))
          + sum by (site) (rate(ray_clearline_jobs_succeeded_total[10m]))) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the jobs of {{ $labels.site }} fail"

      - alert: ClearlineJobsStuck
        expr: >-
          max by (site, state) (ray_clearline_jobs{state=~"CLEANUP_FAILED|PUBLISH_EXHAUSTED"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs of {{ $labels.site }} are {{ $labels.state }}"

      - alert: ClearlineCellsRecycling
        expr: sum by (site) (increase(ray_clearline_cell_recycles_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "the cells of {{ $labels.site }} keep restarting"

      - alert: ClearlineDiskFilling
        expr: >-
          min by (site) (predict_linear(ray_clearline_disk_free_bytes[6h], 86400))
          - max by (site) (ray_clearline_disk_floor_bytes) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "at this rate {{ $labels.site }} pauses intake for lack of disk within a day"
