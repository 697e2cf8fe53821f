"""The Helm chart, as the real API server sees it."""

import json

import pytest

from harness.nodes import CHART

PLUGIN = "kvm.resource=example.com/kvm,tlsSecret=tls,ipv6=true,resources.limits.memory=8Gi,volumes.claim=shared"


@pytest.mark.parametrize(
    ("values", "more"), [("kind", ""), ("eks", ""), ("eks", PLUGIN)], ids=["kind", "eks", "plugin"]
)
def test_the_api_server_accepts_the_chart(kubernetes, tmp_path, unique, values, more):
    options = [CHART, "--values", CHART / f"values-{values}.yaml", *(["--set", more] if more else [])]
    kubernetes.run("helm", "lint", "--strict", *options)
    (tmp_path / "all.yaml").write_text(kubernetes.run("helm", "template", "sandboxd", *options, namespace=unique))
    kubernetes.run("kubectl", "create", "namespace", unique)
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "--output=json", "-f", tmp_path / "all.yaml"]
    made = {it["kind"]: it for it in json.loads(kubernetes.run("kubectl", *apply, namespace=unique))["items"]}
    assert sorted(made) == ["DaemonSet", "Role", "RoleBinding", "Service", "ServiceAccount"]
    [container] = made["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    assert container["securityContext"].get("privileged", False) == (not more)
    assert container["resources"].get("limits") == ({"example.com/kvm": "1", "memory": "8Gi"} if more else None)
    assert ("--volume-dir=/var/lib/sandboxd-volumes" in container["args"]) == bool(more)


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
