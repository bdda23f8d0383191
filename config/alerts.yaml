# Made from config/chart/files/alerts.yaml by `python -m scripts.render_chart`.
# Prometheus rules for berthd. docs/runbook.md has a section for each alert. They assume the scrape job `berthd`, and one
# cluster for each Prometheus.
groups:
- name: berthd
  rules:
  - alert: BerthdDown
    expr: up{job="berthd"} == 0 or absent(up{job="berthd"})
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "berthd {{ $labels.instance }} cannot be scraped."}
  - alert: BerthdNoLeader
    expr: max by (lease) (berthd_leader and on (instance) berthd_dry_run == 0) == 0 or absent(berthd_leader)
    for: 2m
    labels: {severity: critical}
    annotations: {summary: "No berthd leads {{ $labels.lease }}, so its pods are not being scheduled."}
  - alert: BerthdTwoLeaders
    expr: sum by (lease) (berthd_leader) > 1
    for: 3m
    labels: {severity: critical}
    annotations: {summary: "More than one berthd writes for {{ $labels.lease }}."}
  - alert: BerthdLeaderFlapping
    expr: sum(increase(berthd_leader_terms_total[30m])) > 5
    labels: {severity: warning}
    annotations: {summary: "berthd keeps losing its Lease."}
  - alert: BerthdRestarting
    expr: changes(process_start_time_seconds{job="berthd"}[30m]) > 3
    labels: {severity: warning}
    annotations: {summary: "berthd {{ $labels.instance }} keeps restarting."}
  - alert: BerthdNotReady
    expr: berthd_ready == 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "berthd {{ $labels.instance }} has not been able to list the cluster."}
  - alert: BerthdWatchStale
    expr: berthd_watch_failing == 1 or berthd_watch_age_seconds > 900
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "berthd {{ $labels.instance }} is not following {{ $labels.kind }}."}
  - alert: BerthdOverloaded
    expr: >-
      histogram_quantile(0.9, rate(berthd_loop_lag_seconds_bucket[5m])) > 0.5
      or berthd_inbox_depth / berthd_inbox_capacity > 0.9
      or berthd_stuck_actors > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "berthd {{ $labels.instance }} is not keeping up."}
  - alert: BerthdWritesFailing
    expr: >-
      sum by (instance) (rate(berthd_binds_total{result!="bound"}[10m])) > 0.2 * sum by (instance) (rate(berthd_binds_total[10m]))
      or sum by (instance) (rate(berthd_writes_total{result="failed"}[10m])) > 0.5 * sum by (instance) (rate(berthd_writes_total[10m]))
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "The API server refuses many of the writes of berthd {{ $labels.instance }}."}
  - alert: BerthdEvictingMany
    expr: sum by (cause) (increase(berthd_evictions_total{result="evicted"}[30m])) > scalar(max(berthd_pods)) * 0.05 + 20
    labels: {severity: warning}
    annotations: {summary: "berthd evicted over 5% of all pods in 30 minutes, for {{ $labels.cause }}."}
  - alert: BerthdKubeletRejections
    expr: increase(berthd_kubelet_rejections_total[30m]) > 2
    labels: {severity: warning}
    annotations: {summary: "Kubelets are rejecting pods with {{ $labels.reason }}."}
  - alert: BerthdOverloadRiskExceeded
    expr: berthd_batch_overload_risk_observed_ratio > 2 * berthd_batch_overload_risk_asked_ratio
    for: 6h
    labels: {severity: warning}
    annotations: {summary: "Batch {{ $labels.resource }} in pool {{ $labels.pool }} is offered at over twice the risk asked for."}
  - alert: BerthdNodesDegraded
    expr: berthd_batch_degraded_nodes > 0.1 * berthd_nodes
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Over 10% of the nodes offer no batch capacity, for want of reports at {{ $labels.instance }}."}
  - alert: BerthdAgentSilent
    expr: berthd_batch_silent_node == 1 and on (instance) berthd_leader == 1
    for: 1m
    labels: {severity: warning}
    annotations: {summary: "The agent on node {{ $labels.node }} is silent, so the node takes no new batch pod."}
  - alert: BerthdBatchStarved
    expr: >-
      berthd_batch_pool_cpu_millicores{state="throttled"}
      > ignoring (state) (0.5 * berthd_batch_pool_cpu_millicores{state="requested"})
    for: 30m
    labels: {severity: warning}
    annotations: {summary: "Batch pods in the pool {{ $labels.pool }} get under half of the CPU that they request."}
  - alert: BerthdBatchFiguresRewritten
    expr: berthd_batch_rewritten_node == 1
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "Something other than berthd keeps rewriting the batch figures of node {{ $labels.node }}."}
  - alert: BerthdQueueBelowGuarantee
    expr: >-
      berthd_queue_used < berthd_queue_guaranteed
      and on (instance, queue, resource) berthd_queue_refused_pods{reason="Unschedulable"} > 0
      and on (instance) berthd_leader == 1
    for: 30m
    labels: {severity: warning}
    annotations: {summary: "Queue {{ $labels.queue }} waits for {{ $labels.resource }} that it is guaranteed."}
  - alert: BerthdDevicesStranded
    expr: >-
      berthd_devices_stranded > 0.1 * berthd_devices_allocatable
      and on (instance, resource) berthd_queue_refused_pods{reason="Unschedulable"} > 0
    for: 1h
    labels: {severity: info}
    annotations: {summary: "Over 10% of {{ $labels.resource }} is idle and of no use, while pods wait for it."}
  - alert: BerthdPolicyNotInForce
    expr: berthd_reload_failed == 1 or berthd_restart_needed > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "berthd {{ $labels.instance }} does not run the policy in its file."}
  - alert: BerthdRefusingRequests
    expr: rate(berthd_http_refusals_total{code=~"401|403|413|429|500|503"}[10m]) > 0.05
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "berthd {{ $labels.instance }} keeps answering {{ $labels.code }}."}
  - alert: BerthdDroppingEvents
    expr: rate(berthd_events_dropped_total[10m]) > 0
    for: 30m
    labels: {severity: info}
    annotations: {summary: "berthd {{ $labels.instance }} is dropping events."}
