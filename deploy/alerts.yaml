# Alert rules for Prometheus. SandboxdDown expects the scrape job to be named sandboxd.
groups:
  - name: sandboxd
    rules:
      - alert: SandboxdDown
        expr: up{job="sandboxd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Its guests have no network while no daemon runs. Check the daemon, and the scrape's API key.

      - alert: SandboxdOutOfCapacity
        expr: increase(sandboxd_refusals_total{cause="capacity"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing work for lack of memory, disk or descriptors"
          description: Remove sandboxes and snapshots, run `sandboxd gc`, or add a host.

      - alert: SandboxdInternalErrors
        expr: increase(sandboxd_refusals_total{cause="internal"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} have failed inside the daemon"
          description: The daemon's log has each error, as "a request failed".

      - alert: SandboxdSandboxesLost
        expr: sandboxd_sandboxes{state="lost"} > min_over_time(sandboxd_sandboxes{state="lost"}[15m])
        labels: {severity: warning}
        annotations:
          summary: "VMs on {{ $labels.instance }} have ended with no checkpoint to go back to"
          description: "`sandboxd ls --all-tenants` lists the lost sandboxes, and `sandboxd logs` gives each cause."

      - alert: SandboxdSlowCreates
        expr: histogram_quantile(0.9, rate(sandboxd_create_duration_seconds_bucket[10m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One create in ten on {{ $labels.instance }} takes over 5 s"
          description: The host is overloaded, or many creates pull an image or boot a template.

      - alert: SandboxdStoreBehind
        expr: sandboxd_unstored_sandboxes + sandboxd_unstored_changes > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "The object store lacks changes that {{ $labels.instance }} has made"
          description: They would be lost with the host. `storeError` in `sandboxd inspect` says why an upload fails.

      - alert: SandboxdStoreUnavailable
        expr: increase(sandboxd_refusals_total{cause="outage"}[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its object store or its cluster"
          description: Check the object store and the Kubernetes API server.

      # The quotas of sandboxes, CPUs and memory cover all nodes. Each node checks the others against its own count.
      - alert: SandboxdTenantNearQuota
        expr: |
          (
            sum without (instance, pod, node) (sandboxd_tenant_usage{resource=~"sandboxes|cpus|memory_bytes"})
            or max without (instance, pod, node) (sandboxd_tenant_usage)
          ) > 0.9 * max without (instance, pod, node) (sandboxd_tenant_quota)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The tenant {{ $labels.tenant }} has used over 90% of its quota of {{ $labels.resource }}"
          description: Beyond the quota, its requests get 429.
