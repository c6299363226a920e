# For `promtool test rules`: every alert fires for the sick node, and none for the healthy one.
rule_files: [../../packaging/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="syncbn", instance="sick"}', values: 0x30}
      - {series: 'syncbn_ready{instance="sick"}', values: 0x30}
      - {series: 'syncbn_build_info{instance="sick"}', values: 1x30}
      - {series: 'process_start_time_seconds{instance="sick"}', values: 0+60x30}
      - {series: 'syncbn_worker_crashes_total{instance="sick"}', values: 0+1x30}
      - {series: 'syncbn_held_up_groups{instance="sick"}', values: 1x30}
      - {series: 'syncbn_group_failures_total{instance="sick", cause="NETWORK"}', values: 0+1x30}
      - {series: 'syncbn_longest_wait_seconds{instance="sick"}', values: 0+60x30}
      - {series: 'syncbn_rank_cost_ratio{instance="sick", local_rank="0"}', values: 0.5x30}

      - {series: 'up{job="syncbn", instance="well"}', values: 1x24 0 1x5}
      - {series: 'syncbn_ready{instance="well"}', values: 1x24 0 1x5}
      - {series: 'syncbn_build_info{instance="well"}', values: 1x30}
      - {series: 'process_start_time_seconds{instance="well"}', values: 0x20 1200x9}
      - {series: 'syncbn_worker_crashes_total{instance="well"}', values: 0x20 1x9}
      - {series: 'syncbn_held_up_groups{instance="well"}', values: 0x24 1 0x5}
      - {series: 'syncbn_group_failures_total{instance="well", cause="PEER"}', values: 0+1x30}
      - {series: 'syncbn_longest_wait_seconds{instance="well"}', values: 120x30}
      - {series: 'syncbn_rank_cost_ratio{instance="well", local_rank="0"}', values: 0.05x30}
      - {series: 'process_start_time_seconds{instance="another program"}', values: 0+60x30}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{instance="sick"}', value: 8}]
