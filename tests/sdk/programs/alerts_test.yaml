# For `promtool test rules`: each alert of deploy/alerts.yaml fires on the host that has its fault, and on no other.
rule_files: [../../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="sandboxd", instance="bad"}', values: 0x30}
      - {series: 'up{job="sandboxd", instance="good"}', values: 1x30}
      - {series: 'sandboxd_refusals_total{instance="bad", cause="capacity"}', values: 0+1x30}
      - {series: 'sandboxd_refusals_total{instance="bad", cause="internal"}', values: 0+1x30}
      - {series: 'sandboxd_refusals_total{instance="bad", cause="outage"}', values: 0+1x30}
      - {series: 'sandboxd_refusals_total{instance="good", cause="capacity"}', values: 7x30}
      - {series: 'sandboxd_refusals_total{instance="good", cause="quota"}', values: 0+1x30}
      - {series: 'sandboxd_sandboxes{instance="bad", state="lost"}', values: 0x25 1x5}
      - {series: 'sandboxd_sandboxes{instance="good", state="lost"}', values: 2x30}
      - {series: 'sandboxd_create_duration_seconds_bucket{instance="bad", le="5.0"}', values: 0+1x30}
      - {series: 'sandboxd_create_duration_seconds_bucket{instance="bad", le="10.0"}', values: 0+2x30}
      - {series: 'sandboxd_create_duration_seconds_bucket{instance="bad", le="+Inf"}', values: 0+2x30}
      - {series: 'sandboxd_create_duration_seconds_bucket{instance="good", le="5.0"}', values: 0+2x30}
      - {series: 'sandboxd_create_duration_seconds_bucket{instance="good", le="+Inf"}', values: 0+2x30}
      - {series: 'sandboxd_unstored_sandboxes{instance="bad"}', values: 0x30}
      - {series: 'sandboxd_unstored_changes{instance="bad"}', values: 3x30}
      - {series: 'sandboxd_unstored_sandboxes{instance="good"}', values: 0x28 1x2}
      - {series: 'sandboxd_unstored_changes{instance="good"}', values: 0x30}
      - {series: 'sandboxd_tenant_usage{instance="bad", tenant="a", resource="cpus"}', values: 5x30}
      - {series: 'sandboxd_tenant_usage{instance="good", tenant="a", resource="cpus"}', values: 5x30}
      - {series: 'sandboxd_tenant_quota{instance="good", tenant="a", resource="cpus"}', values: 10x30}
      - {series: 'sandboxd_tenant_usage{instance="bad", tenant="a", resource="snapshots"}', values: 5x30}
      - {series: 'sandboxd_tenant_usage{instance="good", tenant="a", resource="snapshots"}', values: 5x30}
      - {series: 'sandboxd_tenant_quota{instance="good", tenant="a", resource="snapshots"}', values: 10x30}
    promql_expr_test:
      - expr: count by (alertname, instance, resource) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SandboxdDown", instance="bad"}', value: 1}
          - {labels: '{alertname="SandboxdOutOfCapacity", instance="bad"}', value: 1}
          - {labels: '{alertname="SandboxdInternalErrors", instance="bad"}', value: 1}
          - {labels: '{alertname="SandboxdSandboxesLost", instance="bad"}', value: 1}
          - {labels: '{alertname="SandboxdSlowCreates", instance="bad"}', value: 1}
          - {labels: '{alertname="SandboxdStoreBehind", instance="bad"}', value: 1}
          - {labels: '{alertname="SandboxdStoreUnavailable", instance="bad"}', value: 1}
          - {labels: '{alertname="SandboxdTenantNearQuota", resource="cpus"}', value: 1}
