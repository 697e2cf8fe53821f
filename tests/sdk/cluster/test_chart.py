"""The Helm chart, as the real API server sees it."""

import json
import re

import pytest

from harness.nodes import CHART

PLUGIN = "kvm.resource=example.com/kvm,tlsSecret=tls,ipv6=true,resources.limits.memory=8Gi,volumes.claim=shared"
# Kubernetes's own numbers: from this priority on a pod is never evicted, and by default others are below these amounts.
CRITICAL_PRIORITY = 2_000_000_000
KUBELETS_DISK_PERCENT = 15
KUBELETS_MEMORY_MIB = 100


def install(kubernetes, folder, namespace, *options):
    """Returns what the API server has made, by kind."""
    (folder / "all.yaml").write_text(kubernetes.run("helm", "template", "sandboxd", *options, namespace=namespace))
    kubernetes.run("kubectl", "create", "namespace", namespace)
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--output=json", "-f", folder / "all.yaml"]
    return {it["kind"]: it for it in json.loads(kubernetes.run("kubectl", *apply, namespace=namespace))["items"]}


@pytest.mark.parametrize(
    ("values", "more"), [("kind", ""), ("eks", ""), ("eks", PLUGIN)], ids=["kind", "eks", "plugin"]
)
def test_the_api_server_accepts_the_chart(kubernetes, tmp_path, unique, values, more):
    options = [CHART, "--values", CHART / f"values-{values}.yaml", *(["--set", more] if more else [])]
    kubernetes.run("helm", "lint", "--strict", *options)
    made = install(kubernetes, tmp_path, unique, *options)
    assert sorted(made) == ["DaemonSet", "Role", "RoleBinding", "Service", "ServiceAccount"]
    [container] = made["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert container["securityContext"].get("privileged", False) == (not more)
    assert container["resources"].get("limits") == ({"example.com/kvm": "1", "memory": "8Gi"} if more else None)
    assert ("--volume-dir=/var/lib/sandboxd-volumes" in container["args"]) == bool(more)


def test_the_kubelet_evicts_no_pod_and_the_daemon_runs_short_before_the_node_does(kubernetes, tmp_path, unique):
    made = install(kubernetes, tmp_path, unique, CHART, "--values", CHART / "values-eks.yaml")
    template = made["DaemonSet"]["spec"]["template"]
    (tmp_path / "pod.json").write_text(
        json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": template["spec"]})
    )
    pod = json.loads(
        kubernetes.run("kubectl", "create", "--output=json", "-f", tmp_path / "pod.json", namespace=unique)
    )
    assert pod["status"]["qosClass"] == "Burstable"
    assert pod["spec"]["priority"] >= CRITICAL_PRIORITY

    options = dict(it.split("=", 1) for it in pod["spec"]["containers"][0]["args"][1:])
    assert int(options["--reserve-disk"].removesuffix("%")) > KUBELETS_DISK_PERCENT
    assert int(options["--reserve-memory"]) / 2 > KUBELETS_MEMORY_MIB

    imported = [it["args"][-1] for it in pod["spec"]["initContainers"]]
    assert imported == ["/usr/share/sandboxd/base.template", "/usr/share/sandboxd/code-interpreter-v1.template"]


def test_the_image_is_for_x86_64_and_has_the_interpreter():
    """This only reads the Dockerfile. scripts/test-package.sh runs its `./dev package`."""
    dockerfile = (CHART.parent / "Dockerfile").read_text()
    assert re.findall(r"^FROM (\S+)", dockerfile, re.MULTILINE) == ["--platform=linux/amd64"] * 2
    assert "RUN ./dev package /package code-interpreter-v1 " in dockerfile
    assert "COPY --from=build /package/*.template /usr/share/sandboxd/\n" in dockerfile


def test_an_ingress_leads_to_every_port_and_extra_volumes_reach_the_daemon(kubernetes, tmp_path, unique):
    volume = {"name": "ceiling", "configMap": {"name": "ceiling", "defaultMode": 0o644}}
    mount = {"name": "ceiling", "mountPath": "/etc/ceiling"}
    values = {
        "ingress": {"host": "api.a.test", "portDomain": "*.B.test", "className": "nginx", "tlsSecret": "both"},
        "extraVolumes": [volume],
        "extraVolumeMounts": [mount],
        "reserve": {"disk": 2_000_000},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    files = ["--values", CHART / "values-kind.yaml", "--values", tmp_path / "values.json"]
    made = install(kubernetes, tmp_path, unique, CHART, *files)

    ingress = made["Ingress"]["spec"]
    assert [rule["host"] for rule in ingress["rules"]] == ingress["tls"][0]["hosts"] == ["api.a.test", "*.b.test"]
    for rule in ingress["rules"]:
        assert rule["http"]["paths"][0]["backend"]["service"] == {"name": "sandboxd", "port": {"name": "api"}}
    pod = made["DaemonSet"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert {"--port-domain=https://b.test", "--reserve-disk=2000000"} <= set(container["args"])
    assert volume in pod["volumes"]
    assert mount in container["volumeMounts"]


def test_a_node_may_touch_only_leases_and_config_maps_in_its_namespace(cluster):
    def may(*action):
        """kubectl exits with 1 both for a no and for an error, so only its answer tells them apart."""
        account = "--as=system:serviceaccount:sandboxd:test"
        answer = cluster.kubernetes.run("kubectl", "auth", "can-i", account, *action, check=False)
        assert answer.startswith(("yes", "no")), answer
        return answer == "yes"

    assert may("update", "leases")
    assert may("watch", "configmaps")
    for action in ["get secrets", "create pods", "list nodes", "get configmaps --namespace=default"]:
        assert not may(*action.split()), action
