"""What the real Helm makes of the chart, with no cluster."""

import json
import tomllib

import msgspec
import pytest
import yaml

from berthd import __version__
from berthd.model.policy.load import load_policy, parse_policy
from scripts.chart_schema import schema_text
from scripts.render_chart import CHART, CONFIG, SCHEMA, plain_manifests
from tests.support.helm import helm_program, rendered
from tests.support.manual import PAGES, blocks_of

OWN_CERTIFICATE = {"tls": {"existingSecret": "mine", "ca": "PEM"}}
"""Also spares Helm the time to make keys."""
ADVICE = "change config/chart, and run: python -m scripts.render_chart"


def policy_text(values, *flags, **options):
    return rendered(OWN_CERTIFICATE | values, *flags, **options)["ConfigMap/berthd-policy"]["data"]["berthd.toml"]


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def test_the_plain_manifests_are_what_the_chart_renders():
    texts = plain_manifests(helm_program())
    for path, text in texts.items():
        assert path.read_text() == text, f"{path.name}: {ADVICE}"
    assert set((CONFIG / "crds").iterdir()) <= texts.keys(), ADVICE


def test_the_schema_has_the_keys_of_the_policy():
    assert SCHEMA.read_text() == schema_text(), ADVICE


def test_the_chart_has_the_version_of_the_program():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_the_policy_of_the_plain_manifests_is_the_charts_default():
    plain, chart = (
        load_policy(str(CONFIG / "deploy/berthd.toml")),
        parse_policy(policy_text({}, namespace="kube-system")),
    )
    assert (plain.server, plain.cluster) == (chart.server, chart.cluster)
    assert msgspec.structs.replace(plain.election, name="berthd") == chart.election


def test_a_policy_reaches_the_daemon_unchanged_whether_it_is_given_as_values_or_as_toml():
    policy = {}
    for block in (block for page in PAGES for block in blocks_of(page) if block.language == "toml"):
        policy |= tomllib.loads(block.text)
    policy = {name: policy[name] for name in policy.keys() - {"server", "cluster", "election", "queues"}}
    policy["batch"].pop("colocation_config", None)
    policy["admission"] = {"profiles": [{"selector": {"a.example/b": 'q"uo\\te <é>\n'}}]}
    policy["preemption"] = {"enable": False, "evictions_per_minute": 3_000_000}
    assert len(policy) > 5
    text = policy_text({"policy": policy})
    assert json.dumps({name: tomllib.loads(text)[name] for name in policy}, sort_keys=True).replace(".0,", ",") == (
        json.dumps(policy, sort_keys=True).replace(".0,", ",")
    )
    own_sections = "[server]" + text.partition("[server]")[2].partition("\n[")[0]
    assert policy_text({"policyToml": text.replace(own_sections, "")}) == text


def test_values_win_over_toml_and_the_users_clients_join_the_charts():
    toml = '[batch]\nenable = true\n[election]\nname = "gpu"\n'
    toml += '[[server.clients]]\nservice_account = "a/b"\nrights = ["read"]'
    objects = rendered(OWN_CERTIFICATE | {"policyToml": toml}, "--set=policy.batch.enable=false")
    policy = parse_policy(objects["ConfigMap/berthd-policy"]["data"]["berthd.toml"])
    assert not policy.colocation.top.enable
    accounts = [client.service_account for client in policy.server.clients]
    assert accounts == ["platform/berthd-agent", "platform/berthd-reader", "a/b"]
    assert policy.election.lease_key(policy.cluster) == "platform/gpu"
    assert objects["Role/berthd-lease"]["rules"][1]["resourceNames"] == ["gpu"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        pytest.param({"dryrun": False}, "dryrun", id="a misspelt value"),
        pytest.param({"dryRun": None}, "dryRun", id="a dry run is not ended by deleting its key"),
        pytest.param({"policy": {"batch": {"enabel": True}}}, "enabel", id="a misspelt key of the policy"),
        pytest.param({"policy": {"preemption": {"attempts": 0}}}, "attempts", id="a number out of range"),
        pytest.param({"policy": {"queues": {"file": "q.yaml"}}}, '"q.yaml", which is not under', id="a missing file"),
        pytest.param({"policy": {"election": {"enable": False}}}, "both would write", id="no election"),
        pytest.param({"policy": {"election": {"namespace": "x"}}}, "election.namespace", id="a Lease elsewhere"),
        pytest.param({"policyToml": '[cluster]\nkubeconfig = "k"'}, "cluster.kubeconfig", id="a kubeconfig"),
        pytest.param({"policyToml": "[batch"}, "not valid TOML", id="broken TOML"),
        pytest.param({"existingPolicy": "mine", "files": {"a": "b"}}, "would be ignored", id="two policies"),
        pytest.param({"tls": {"existingSecret": "mine"}}, "needs tls.ca", id="a certificate that nobody trusts"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, message):
    with pytest.raises(AssertionError, match=message):
        rendered(OWN_CERTIFICATE | values)


def test_every_object_is_in_the_releases_namespace_even_if_its_name_is_a_number():
    monitoring = dict.fromkeys(("serviceMonitor", "alerts"), True)
    objects = rendered(OWN_CERTIFICATE | {"dryRun": False, "monitoring": monitoring}, namespace="2024")
    subjects = [subject for found in objects.values() for subject in found.get("subjects", ())]
    metadata = [found["metadata"] for found in objects.values()]
    assert {part["namespace"] for part in (*subjects, *metadata) if "namespace" in part} == {"2024"}
    assert objects["PrometheusRule/berthd"]["spec"] == yaml.safe_load((CONFIG / "alerts.yaml").read_text())


def test_the_agent_follows_its_values():
    agent = {"enforce": False, "kubeletSettings": {"gke": None, "k0s": {"path": "/run/k0s/kubelet"}}}
    spec = pod_spec(rendered(OWN_CERTIFICATE | {"agent": agent})["DaemonSet/berthd-agent"])
    mounts = {mount["name"]: mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]}
    assert mounts.keys() == {volume["name"] for volume in spec["volumes"]}
    assert mounts["k0s"] == "/host/run/k0s/kubelet" and "gke" not in mounts
    assert spec["containers"][0]["args"][-1] == "--no-enforce"


def test_critical_pods_get_their_quota_on_gke_alone():
    assert "ResourceQuota/berthd-critical-pods" in rendered(OWN_CERTIFICATE, "--kube-version=v1.33.4-gke.100")
    assert "ResourceQuota/berthd-critical-pods" not in rendered(OWN_CERTIFICATE)
