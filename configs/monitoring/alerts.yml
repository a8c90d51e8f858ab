# The latency threshold is a starting point: set it to what you promise your clients.
groups:
  - name: lockstep
    rules:
      - alert: LockstepDown
        expr: up{job="lockstep"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's key"

      - alert: LockstepNoGroupServing
        expr: lockstep:num_groups_serving == 0 unless lockstep:model_held == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No group can serve {{ $labels.model_name }}; `lockstep status` says why"

      - alert: LockstepStalled
        expr: >-
          rate(lockstep:engine_steps_total[2m]) == 0
          and lockstep:num_requests_running + lockstep:num_requests_waiting > 0
          unless lockstep:model_held == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has requests and finishes no step"

      - alert: LockstepGroupsFailing
        expr: increase(lockstep:group_failures_total[15m]) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Groups of {{ $labels.model_name }} have failed three times in 15 minutes"

      - alert: LockstepRequestsFailing
        expr: >-
          sum by (instance, model_name) (rate(lockstep:request_success_total{finished_reason="error"}[5m]))
          / sum by (instance, model_name) (rate(lockstep:request_success_total[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.model_name }} end in an error"

      - alert: LockstepQueueFull
        expr: rate(lockstep:request_refused_total{reason="queue_full"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} refuses requests for lack of room; add groups"

      - alert: LockstepSlowFirstToken
        expr: histogram_quantile(0.95, rate(lockstep:time_to_first_token_seconds_bucket[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests to {{ $labels.model_name }} wait 5 s for a token"

      - alert: LockstepPreempting
        expr: rate(lockstep:recomputed_tokens_total[5m]) / rate(lockstep:computed_tokens_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} does over 10% of its work twice; its KV cache is too small"

      - alert: LockstepEmptyReplies
        expr: >-
          (rate(lockstep:empty_replies_total[10m]) + rate(lockstep:blank_replies_total[10m]))
          / sum without (finished_reason) (rate(lockstep:request_success_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the replies of {{ $labels.model_name }} have no text; check its chat template"

      - alert: LockstepAuditMismatch
        expr: increase(lockstep:audit_mismatches_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A group of {{ $labels.model_name }} has computed a wrong result; /status says which"
