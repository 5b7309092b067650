# Example Prometheus rules, for a scrape job called flawd.
groups:
  - name: flawd
    rules:
      - alert: FlawdDown
        expr: up{job="flawd"} == 0
        for: 2m
      - alert: FlawdFault
        expr: flawd_ready == 0
        for: 1m
      - alert: FlawdHung
        expr: rate(flawd_beats_total[2m]) == 0
      - alert: FlawdAlarm
        expr: increase(flawd_alarms_total[5m]) > 0
      - alert: FlawdAlarmsUndelivered
        expr: flawd_output_backlog_seconds > 300
      - alert: FlawdOnTheCpu
        expr: flawd_gpu_fallback == 1
