"""The metrics and the alert rules, as Prometheus and its promtool read them."""

import json
import re
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx

from harness import TESTS
from harness.loopback import client
from harness.ports import free_ports
from harness.waiting import eventually

ROOT = TESTS.parents[1]
RULES = ROOT / "deploy/alerts.yaml"


@cache
def program(name):
    return Path(subprocess.check_output([ROOT / "scripts/prometheus.sh"], text=True).strip(), name)


def promtool(*arguments, stdin=""):
    done = subprocess.run([program("promtool"), *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def prometheus(server, folder):
    """Runs a Prometheus that scrapes `server`. Yields a function that gives a query's values."""
    [port] = free_ports(1)
    job = {
        "job_name": "sandboxd",
        "scrape_interval": "5s",
        "authorization": {"credentials": server.key},
        "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}],
    }
    (folder / "config.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "scrape_configs": [job]}))
    command = [program("prometheus"), "--config.file=config.yaml", f"--web.listen-address=127.0.0.1:{port}"]
    # Debian's build would keep its data in /var/lib, where one run would find the samples of another.
    command += ["--storage.tsdb.path=data", "--log.level=warn"]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL) as process:

        def query(expression):
            assert process.poll() is None, f"Prometheus exited with {process.returncode}"
            try:
                answer = client.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": expression})
            except httpx.TransportError:
                return []
            results = answer.json()["data"]["result"] if answer.is_success else []
            return [float(result["value"][1]) for result in results]

        try:
            yield query
        finally:
            process.kill()


def test_promtool_accepts_the_rules_and_the_metrics_and_each_alert_fires_on_its_fault(server):
    promtool("check", "rules", RULES)
    promtool("test", "rules", TESTS / "programs/alerts_test.yaml")
    metrics = server.api("GET", "/metrics").text
    promtool("check", "metrics", stdin=metrics)
    missing = {name for name in re.findall(r"sandboxd_\w+", RULES.read_text()) if f"\n{name}" not in metrics}
    # This server has no object store.
    assert missing == {"sandboxd_unstored_sandboxes", "sandboxd_unstored_changes"}


def test_prometheus_scrapes_times_tenants_and_refusals(server, sandbox, tmp_path):
    sandbox.commands.run("true")
    assert server.api("GET", "/sandboxes/none").status_code == 404
    assert server.api("GET", f"/sandboxes/{sandbox.sandbox_id}/stats").json()["usage"]["cpuSeconds"] > 0
    with prometheus(server, tmp_path) as query:
        eventually(lambda: query("up") == [1], "Prometheus to scrape the server")
        for expression in [
            'sandboxd_sandboxes{state="running"}',
            "sandboxd_creates_total",
            'sandboxd_http_responses_total{code="404"}',
            'sandboxd_refusals_total{cause="not_found"}',
            "histogram_quantile(0.5, sandboxd_create_duration_seconds_bucket)",
            "histogram_quantile(0.5, sandboxd_command_duration_seconds_bucket)",
            'sandboxd_tenant_usage{tenant="default", resource="cpus"}',
            'sandboxd_tenant_cpu_seconds_total{tenant="default"}',
            'sandboxd_tenant_memory_bytes{tenant="default"}',
        ]:
            assert query(f"{expression} > 0"), expression
