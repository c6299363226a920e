# Alert rules for Prometheus. The first expects the scrape job to be named syncbn.
groups:
  - name: syncbn
    rules:
      - alert: SyncbnDown
        expr: up{job="syncbn"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "syncbnd on {{ $labels.instance }} does not answer"
          description: "Jobs with a rank there are paused. See `systemctl status syncbnd`."

      - alert: SyncbnNotReady
        expr: avg_over_time(syncbn_ready[2m]) < 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "syncbnd on {{ $labels.instance }} cannot serve new groups"
          description: "/readyz says why."

      - alert: SyncbnRestarting
        expr: changes((process_start_time_seconds and on (job, instance) syncbn_build_info)[15m:]) > 3
        labels: {severity: warning}
        annotations:
          summary: "syncbnd on {{ $labels.instance }} keeps restarting"
          description: "See `journalctl -u syncbnd`."

      - alert: SyncbnWorkersCrashing
        expr: increase(syncbn_worker_crashes_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Workers on {{ $labels.instance }} keep dying"
          description: "See `journalctl -u syncbnd`."

      - alert: SyncbnPeerLost
        expr: syncbn_held_up_groups > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.instance }} waits for another node or a link"
          description: "`syncbnctl status` names the node."

      - alert: SyncbnNetworkFailures
        expr: increase(syncbn_group_failures_total{cause=~"NETWORK|DAEMON|VERSION|SYSTEM"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A job on {{ $labels.instance }} failed through no fault of its own ({{ $labels.cause }})"
          description: "`syncbnctl status` lists it as recently ended."

      # A rank may be validating, or saving a checkpoint.
      - alert: SyncbnJobStalled
        expr: syncbn_longest_wait_seconds > 600
        labels: {severity: info}
        annotations:
          summary: "A job on {{ $labels.instance }} has waited 10 minutes for a rank"
          description: "`syncbnctl status` names the rank, its host and the layer."

      - alert: SyncbnSlowRank
        expr: avg_over_time(syncbn_rank_cost_ratio[5m]) > 0.2
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Local rank {{ $labels.local_rank }} on {{ $labels.instance }} slows its job down"
          description: "The others lose {{ $value | humanizePercentage }} of their time to it."
