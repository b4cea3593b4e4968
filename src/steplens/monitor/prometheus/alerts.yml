# Prometheus rules for a job under steplens's monitor. Give each training job its own `job` label.
groups:
  - name: steplens
    rules:
      - alert: TrainingSlow
        expr: max by (job) (steplens_slowdown_ratio and steplens_slow == 1 and steplens_running == 1)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.job }} takes {{ $value | printf "%.2f" }} times its usual step time'
          description: Run steplens watch on its folder, for the slow rank and the capture's report.
      - alert: TrainingStalled
        expr: |
          max by (job) (time() - steplens_last_step_timestamp_seconds and steplens_running == 1) > 300
          unless on (job) steplens_evaluating == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A rank of {{ $labels.job }} has ended no step for {{ $value | humanizeDuration }}"
          description: Run steplens watch on its folder, for the rank that stopped and its stack.
      - alert: TrainingWaitsForInput
        # The GPU's clock where there is one: a host that runs ahead can wait at no cost.
        expr: |
          (
              sum by (job, rank) (rate(steplens_phase_seconds_sum{phase="input", clock="device"}[10m]))
            / sum by (job, rank) (rate(steplens_phase_seconds_sum{clock="device"}[10m]))
            or
              sum by (job, rank) (rate(steplens_phase_seconds_sum{phase="input", clock="host"}[10m]))
            / sum by (job, rank) (rate(steplens_phase_seconds_sum{clock="host"}[10m]))
          ) > 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} of {{ $labels.job }} waits for input {{ $value | humanizePercentage }} of the time"
      - alert: GpuThrottled
        # A busy GPU is often at its power cap, and that is as it should be.
        expr: steplens_throttled{reason!="power_cap"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The GPU of rank {{ $labels.rank }} of {{ $labels.job }} is throttled: {{ $labels.reason }}"
      - alert: MonitoringLosesData
        expr: |
          sum by (job) (increase(steplens_monitor_lost_total[10m])) > 0
          or sum by (job) (increase(steplens_metrics_lost_total[10m])) > 0
          or sum by (job) (steplens_metrics_unread) > 0
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.job }} loses metrics or log lines: look for a full disk or growing labels"
