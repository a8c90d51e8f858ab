# promtool test rules configs/monitoring/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a busy, healthy server raises nothing
    interval: 30s
    input_series:
      - {series: 'up{job="lockstep"}', values: 1x40}
      - {series: 'lockstep:num_groups_serving', values: 2x40}
      - {series: 'lockstep:num_requests_running', values: 9x40}
      - {series: 'lockstep:num_requests_waiting', values: 1x40}
      - {series: 'lockstep:engine_steps_total', values: 0+900x40}
      - {series: 'lockstep:group_failures_total', values: 0x20 1x19}
      - {series: 'lockstep:request_success_total{finished_reason="stop"}', values: 0+200x40}
      - {series: 'lockstep:request_success_total{finished_reason="error"}', values: 0+1x40}
      - {series: 'lockstep:request_refused_total{reason="queue_full"}', values: 0x40}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{le="5.0"}', values: 0+199x40}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{le="7.5"}', values: 0+200x40}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+200x40}
      - {series: 'lockstep:computed_tokens_total', values: 0+9000x40}
      - {series: 'lockstep:recomputed_tokens_total', values: 0+90x40}
      - {series: 'lockstep:empty_replies_total', values: 0+1x40}
      - {series: 'lockstep:blank_replies_total', values: 0x40}
      - {series: 'lockstep:audit_mismatches_total', values: 0x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: all ten fire when everything is wrong
    interval: 30s
    input_series:
      - {series: 'up{job="lockstep"}', values: 0x40}
      - {series: 'lockstep:num_groups_serving', values: 0x40}
      - {series: 'lockstep:num_requests_running', values: 0x40}
      - {series: 'lockstep:num_requests_waiting', values: 9x40}
      - {series: 'lockstep:engine_steps_total', values: 900x40}
      - {series: 'lockstep:group_failures_total', values: 0x20 3x19}
      - {series: 'lockstep:request_success_total{finished_reason="stop"}', values: 0+200x40}
      - {series: 'lockstep:request_success_total{finished_reason="error"}', values: 0+9x40}
      - {series: 'lockstep:request_refused_total{reason="queue_full"}', values: 0+1x40}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{le="5.0"}', values: 0+150x40}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{le="7.5"}', values: 0+200x40}
      - {series: 'lockstep:time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+200x40}
      - {series: 'lockstep:computed_tokens_total', values: 0+9000x40}
      - {series: 'lockstep:recomputed_tokens_total', values: 0+2000x40}
      - {series: 'lockstep:empty_replies_total', values: 0+10x40}
      - {series: 'lockstep:blank_replies_total', values: 0+10x40}
      - {series: 'lockstep:audit_mismatches_total', values: 0x20 1x19}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: "{}", value: 10}]

  - name: a model that is parked or waking raises nothing
    interval: 30s
    input_series:
      - {series: 'lockstep:num_groups_serving', values: 0x40}
      - {series: 'lockstep:model_held', values: 1x40}
      - {series: 'lockstep:num_requests_running', values: 0x40}
      - {series: 'lockstep:num_requests_waiting', values: 0x30 2x9}
      - {series: 'lockstep:engine_steps_total', values: 900x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: one mismatch of an audit fires at once, and for an hour
    interval: 30s
    input_series:
      - {series: 'lockstep:audit_mismatches_total{model_name="m"}', values: 0x20 1x160}
    alert_rule_test:
      - {alertname: LockstepAuditMismatch, eval_time: 10m, exp_alerts: []}
      - alertname: LockstepAuditMismatch
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations:
              summary: "A group of m has computed a wrong result; /status says which"
      - {alertname: LockstepAuditMismatch, eval_time: 75m, exp_alerts: []}
