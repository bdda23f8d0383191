"""Kubeconfigs and the `[cluster]` and `[election]` sections, good and bad. Needs no control plane."""

import base64
import json
import sys

import pytest
import yaml

from berthd.cluster.credentials import Credentials
from berthd.cluster.kubeconfig import read_kubeconfig, service_account
from berthd.cluster.kubernetes import connect
from berthd.model.formats.errors import BadInput
from berthd.model.policy.cluster import ClusterSection, ElectionSection

UNEXPIRED_JWT = "e30." + base64.b64encode(b'{"exp": 4102444800}').decode().rstrip("=") + ".c2ln"


def kubeconfig(user=None, **cluster):
    return {
        "current-context": "main",
        "contexts": [{"name": "main", "context": {"cluster": "c", "user": "u"}}, {"name": "broken", "context": 5}],
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1/prefix/", **cluster}}],
        "users": [{"name": "u", "user": user}],
    }


def plugin(*command):
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": command[0], "args": list(command[1:])}}


async def endpoint_of(path):
    credentials = Credentials("test", lambda: read_kubeconfig(path, ""))
    await credentials.load()
    return credentials.endpoint


@pytest.mark.parametrize(
    ("user", "header"),
    [
        ({"token": "abc"}, "Authorization: Bearer abc"),
        ({"token": "stale", "tokenFile": "beside"}, "Authorization: Bearer from-file"),
        ({"username": "a", "password": "b"}, "Authorization: Basic YTpi"),
        ({"token": "abc", "as": "jo", "as-groups": ["ops"]}, "Impersonate-User: jo\r\nImpersonate-Group: ops"),
        ({"as": "jo", "as-uid": "42"}, "Impersonate-User: jo\r\nImpersonate-Uid: 42"),
        ({"as": "jo", "as-user-extra": {"a.io/b": ["1", "2"]}}, "-Extra-a.io%2Fb: 1\r\nImpersonate-Extra-a.io%2Fb: 2"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": UNEXPIRED_JWT}}}, f"Bearer {UNEXPIRED_JWT}"),
    ],
)
async def test_ways_to_sign_in(tmp_path, user, header):
    (tmp_path / "beside").write_text("from-file\r\n")
    (tmp_path / "config").write_text(yaml.safe_dump(kubeconfig(user)))
    assert f"{header}\r\n" in (await endpoint_of(tmp_path / "config")).header_lines


async def test_an_exec_plugin_gets_the_cluster_s_extension(tmp_path):
    script = (
        "import json, os; cluster = json.loads(os.environ['KUBERNETES_EXEC_INFO'])['spec']['cluster'];"
        "print(json.dumps({'status': {'token': cluster['config']['audience'] + '-' + '-'.join(sorted(cluster))}}))"
    )
    user = plugin(sys.executable, "-c", script)
    user["exec"]["provideClusterInfo"] = True
    extensions = [
        {"name": "other", "extension": {"audience": "wrong"}},
        {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "prod"}},
    ]
    (tmp_path / "config").write_text(yaml.safe_dump(kubeconfig(user, extensions=extensions)))
    assert "Bearer prod-config-server\r\n" in (await endpoint_of(tmp_path / "config")).header_lines


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
async def test_files_as_people_save_them(tmp_path, encoding, dump):
    (tmp_path / "config").write_text(dump(kubeconfig()), encoding, newline="\r\n")
    endpoint = await endpoint_of(tmp_path / "config")
    assert (str(endpoint.route.address), endpoint.path_prefix) == ("127.0.0.1:1", "/prefix")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read .*No such file"),
        ("", "not a kubeconfig"),
        ("users:\n- token: SECRET: x", "line 2, column"),
        ("[" * 5000 + "]" * 5000, "nest"),
        ("a: &a [" + "*a," * 20 + "]", "aliases"),
        ("users:\n- token: !SECRET", "line 2, .*tag"),
        ("users:\n- token: !!int SECRET", "not valid YAML"),
        ("users:\n\t- token: SECRET", r"line 2, .*\\t"),
        ({**kubeconfig(), "current-context": ""}, "no current-context"),
        ({**kubeconfig(), "current-context": "mian"}, "no context 'mian'; did you mean main"),
        (kubeconfig(server="ftp://127.0.0.1"), "server is not an http or https URL"),
        (kubeconfig(server="https://127.0.0.1:99999"), "server is not an http or https URL"),
        (kubeconfig(**{"proxy-url": "socks4://127.0.0.1:1"}), "proxy-url is not an http, https or socks5 URL"),
        (kubeconfig(**{"certificate-authority-data": "SECRET!"}), "cluster 'c': Invalid base64"),
        (kubeconfig(**{"certificate-authority-data": "YWJj"}), "not PEM certificates"),
        (kubeconfig({"client-certificate-data": "YWJj"}), "not a PEM certificate with its unencrypted key"),
        (kubeconfig({"token": "SECRET\nX: y"}), "Authorization holds a line break"),
        (kubeconfig({"tokenFile": "gone"}), "gone: No such file"),
        (kubeconfig(plugin("./gone")), "cannot run exec plugin './gone'"),
        (kubeconfig(plugin("sh", "-c", "echo sign in first >&2; exit 3")), "exited with 3: sign in first"),
        (kubeconfig(plugin("echo", "SECRET")), "printed no ExecCredential"),
        (kubeconfig({"auth-provider": {"name": "azure"}}), "'azure' is not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_an_unusable_kubeconfig_is_named_with_its_cause_and_no_secret(tmp_path, content, complaint):
    path = tmp_path / "config"
    if content is not None:
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    with pytest.raises(BadInput, match=f"^kubeconfig {path}: .*{complaint}") as refusal:
        async with connect(ClusterSection(kubeconfig=str(path))):
            pass
    assert "SECRET" not in str(refusal.value)


def test_a_pods_own_account():
    environment = {"KUBERNETES_SERVICE_HOST": "::1", "KUBERNETES_SERVICE_PORT": "443"}
    assert service_account(environment).server.server == "https://[::1]:443"
    with pytest.raises(BadInput, match="is berthd running in a pod"):
        service_account({})


def test_each_pool_gets_its_own_lease():
    def key(**selector):
        return ElectionSection().lease_key(ClusterSection(node_selector=selector))

    assert key() == "kube-system/berthd"
    assert len({key(), key(pool="a"), key(pool="b")}) == 3
    assert key(pool="a", zone="z") == key(zone="z", pool="a")


@pytest.mark.parametrize(
    ("section", "keys", "complaint"),
    [
        (ClusterSection, {"kubeconfig": "a", "in_cluster": True}, "not both"),
        (ClusterSection, {"context": "a"}, "needs a kubeconfig"),
        (ElectionSection, {"lease_duration": 8}, "longer than renew_deadline"),
        (ElectionSection, {"retry_period": 6}, "twice retry_period"),
        (ElectionSection, {"retry_period": 0}, "at least 50ms"),
    ],
)
def test_keys_that_contradict_each_other(section, keys, complaint):
    with pytest.raises(BadInput, match=complaint):
        section(**keys)
