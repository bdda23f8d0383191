"""Who may call what: a real `berthd serve` with a plain listener and two TLS ones, all on loopback."""

import json
import signal
import ssl
from types import SimpleNamespace

import pytest

from berthd.model.formats.errors import BadInput
from berthd.model.policy.load import parse_policy
from berthd.web.common import Right
from tests.support.calls import all_routes, call
from tests.support.certificates import Authority
from tests.support.embedded import embedded_daemon
from tests.support.objects import node
from tests.support.process import free_port
from tests.support.showcase import serving
from tests.support.topology import node_topology
from tests.support.usage import node_metric, zones_report
from tests.support.waiting import eventually

TOKENS = {name: f"secret-{name}-0123456789" for name in ("read", "push", "write", "n1", "n2")}
CALLS = {
    "read": ("GET", "/v1/nodes", None),
    "push": ("POST", "/v1/metrics", node_metric("n1")),
    "write": ("POST", "/v1/objects", node("n1")),
}
SERVER = """
anonymous = ["read"]
[[server.listeners]]
listen = "127.0.0.1:{secure}"
anonymous = []
cert_file = "server.crt"
key_file = "server.key"
client_ca_file = "believed.crt"
[[server.listeners]]
listen = "127.0.0.1:{pushes}"
rights = ["push"]
anonymous = []
cert_file = "server.crt"
key_file = "server.key"
"""
CLIENTS = """clients = [
  { token_file = "read.token", rights = ["read"] },
  { token_file = "push.token", rights = ["push"] },
  { token_file = "write.token", rights = ["write"] },
  { node_tokens_file = "nodes.tokens", rights = ["push"] },
  { common_name = "system:kube-scheduler", rights = ["write"] },
  { common_name = "system:node:*", rights = ["push"] },
]"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    authority, ports = Authority(folder), {"secure": free_port(), "pushes": free_port()}
    authority.issue("berthd", "server")
    (folder / "believed.crt").write_bytes(authority.path.read_bytes())
    for right in CALLS:
        (folder / f"{right}.token").write_text(f"# as Notepad saves it\r\n{TOKENS[right]} \r\n", "utf-8-sig")
    (folder / "nodes.tokens").write_text(f"n1 {TOKENS['n1']}\n\nn2\t{TOKENS['n2']}")
    with serving(folder, "", "--log-level=debug", server=CLIENTS + SERVER.format(**ports)) as daemon:
        yield SimpleNamespace(folder=folder, ca=authority, tls=authority.client(), daemon=daemon, **ports)


def statuses(port, **credentials):
    return {right: call(port, *request, **credentials)[0] for right, request in CALLS.items()}


def reload(daemon):
    """The error, if it failed."""

    def tries():
        reloads = daemon.get("/v1/status")["reload"]
        return reloads["succeeded"] + reloads["failed"]

    before = tries()
    daemon.signal(signal.SIGHUP)
    eventually(lambda: tries() > before, "the reload")
    return daemon.get("/v1/status")["reload"]["error"]


@pytest.mark.parametrize("right", CALLS)
def test_no_right_implies_another(site, right):
    assert statuses(site.secure, token=TOKENS[right], tls=site.tls) == dict.fromkeys(CALLS, 403) | {right: 200}


@pytest.mark.parametrize("token", [None, "x", TOKENS["write"][:-1], TOKENS["write"] + "0", "\xff" * 20, "a.b.c"])
def test_without_a_known_token_nothing_is_allowed(site, token):
    assert statuses(site.secure, token=token, tls=site.tls) == dict.fromkeys(CALLS, 401)


async def test_every_route_needs_a_credential_but_these(site):
    routes = all_routes()
    open_to_all = {
        r.path
        for r in routes
        if call(site.secure, r.method, r.path.replace("{", "").replace("}", ""), tls=site.tls)[0] != 401
    }
    assert open_to_all == {"/", "/page/{file}", "/healthz", "/readyz", "/v1/admission"}
    assert {route.right for route in routes if route.method != "GET" and route.path not in open_to_all} == {
        Right.PUSH,
        Right.WRITE,
    }


def test_anonymous_rights_are_only_those_named(site):
    assert statuses(site.daemon.port) == {"read": 200, "push": 401, "write": 401}


def test_a_listener_serves_only_its_own_rights(site):
    answers = {right: call(site.pushes, *CALLS[right], TOKENS[right], site.tls)[0] for right in CALLS}
    assert answers == {"read": 403, "push": 200, "write": 403}
    assert call(site.pushes, "GET", "/readyz", tls=site.tls)[0] == 200


def test_a_tls_listener_answers_no_plain_http(site):
    assert call(site.secure, "GET", "/healthz")[0] == 0


def test_client_certificates(site):
    def showing(pair):
        return statuses(site.secure, tls=site.ca.client(pair))

    name = "system:kube-scheduler"
    assert showing(site.ca.issue(name)) == {"read": 403, "push": 403, "write": 200}
    assert showing(site.ca.issue(f"{name}-2")) == dict.fromkeys(CALLS, 401)
    assert showing(site.ca.issue(name, days=-1)) == dict.fromkeys(CALLS, 0)
    assert showing(Authority(site.folder, "stranger").issue(name)) == dict.fromkeys(CALLS, 0)


@pytest.mark.parametrize("credential", ["token", "certificate"])
@pytest.mark.parametrize("report", [node_metric, node_topology, lambda name: zones_report(name, (4, "1Gi"))])
def test_a_node_reports_for_itself_only(site, credential, report):
    tls = site.ca.client(site.ca.issue("system:node:n1")) if credential == "certificate" else site.tls

    def push(body):
        return call(site.secure, "POST", "/v1/metrics", body, TOKENS["n1"] if credential == "token" else None, tls)

    assert push(report("n1"))[0] == 200
    named_twice = json.dumps(report("n1")).removesuffix("}") + ', "metadata": {"name": "other"}}'
    for body in (report("other"), {"kind": "List", "items": [report("n1"), report("other")]}, named_twice.encode()):
        status, text = push(body)
        assert status == 403 and "reports for the node" in text
    assert "berthd_unknown_nodes 0.0" in site.daemon.get("/metrics").decode()


def test_a_reload_replaces_tokens_and_a_bad_file_replaces_none(site):
    def reads(token):
        return call(site.secure, *CALLS["read"], token, site.tls)[0]

    new, files = "secret-rotated-0123456789", [site.folder / "read.token", site.folder / "nodes.tokens"]
    originals = [path.read_bytes() for path in files]
    files[0].write_text(new)
    files[1].write_text("secret-with-no-node-0123")
    assert "nodes.tokens: line 1: expected a node's name and a token" in reload(site.daemon)
    assert "secret-" not in json.dumps(site.daemon.get("/v1/status"))
    assert (reads(TOKENS["read"]), reads(new)) == (200, 401)
    files[1].write_bytes(originals[1])
    assert reload(site.daemon) is None
    assert (reads(TOKENS["read"]), reads(new)) == (401, 200)
    files[0].write_bytes(originals[0])
    reload(site.daemon)


def test_a_reload_replaces_the_certificate_and_the_authorities(site):
    scheduler = site.ca.client(site.ca.issue("system:kube-scheduler"))
    certificate, _ = site.ca.issue("renewed", "server")
    (site.folder / "believed.crt").write_bytes(Authority(site.folder, "next").path.read_bytes())
    assert reload(site.daemon) is None
    assert ssl.get_server_certificate(("127.0.0.1", site.secure)) == certificate.read_text()
    assert call(site.secure, *CALLS["write"], tls=scheduler)[0] == 0
    (site.folder / "believed.crt").write_bytes(site.ca.path.read_bytes())
    reload(site.daemon)
    assert call(site.secure, *CALLS["write"], tls=scheduler)[0] == 200


def test_secrets_reach_neither_log_nor_status(site):
    token = TOKENS["read"]
    call(site.secure, "POST", f"/v1/objects?token={token}", b"{", token, site.tls)
    call(site.secure, "GET", "/v1/nodes", None, "secret-but-wrong-0123456789", site.tls)
    assert call(site.secure, "GET", "/v1/nodes", None, f"{token}\x01", site.tls)[0] == 400
    assert call(site.secure, "GET", "/v1/nodes", None, token * 500, site.tls)[0] == 400
    shown = site.daemon.log + json.dumps(site.daemon.get("/v1/status")) + site.daemon.get("/metrics").decode()
    assert "refused" in site.daemon.log
    assert "secret-" not in shown and "PRIVATE KEY" not in shown and "Traceback" not in shown


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        pytest.param({}, 200, id="no browser"),
        pytest.param({"Sec-Fetch-Mode": "cors"}, 200, id="Node's fetch"),
        pytest.param({"Sec-Fetch-Site": "same-origin"}, 200, id="berthd's page"),
        pytest.param({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200, id="a forwarded port"),
        pytest.param({"Host": "[::1]:8713"}, 200, id="an IPv6 address"),
        pytest.param({"Host": "Berthd.Example.:8713"}, 200, id="a listed name"),
        pytest.param({"Sec-Fetch-Site": "cross-site"}, 403, id="another site"),
        pytest.param({"Sec-Fetch-Site": "same-site"}, 403, id="another port"),
        pytest.param({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403, id="a form"),
        pytest.param({"Origin": "http://other.example"}, 403, id="an old browser"),
        pytest.param({"Origin": "null"}, 403, id="a sandboxed frame"),
        pytest.param({"Host": "other.example:8713", "Sec-Fetch-Site": "same-origin"}, 403, id="DNS rebinding"),
        pytest.param({"Host": "127.0.0.1.other.example"}, 403, id="a name like an address"),
        pytest.param({"Host": "localhost.other.example"}, 403, id="a name like localhost"),
    ],
)
async def test_a_page_on_another_origin_cannot_write(headers, status):
    async with embedded_daemon('[server]\nlisten = "127.0.0.1:0"\nhosts = ["berthd.example"]') as daemon:
        async with daemon.http.post("/v1/objects", data=json.dumps(node("n1")), headers=headers) as reply:
            assert reply.status == status and "Access-Control-Allow-Origin" not in reply.headers
        assert bool(daemon.objects("nodes")) == (status == 200)


async def test_a_link_may_be_followed_but_a_rebound_name_reads_nothing():
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    async with embedded_daemon() as daemon:
        for headers, status in ((link, 200), (link | {"Host": "other.example"}, 403)):
            async with daemon.http.get("/v1/status", headers=headers) as reply:
                assert reply.status == status


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('listen = ":8713"', "set cert_file and key_file, or insecure"),
        ('listen = "[::]:8713"', "beyond loopback"),
        ('listen = "berthd.example:8713"', "beyond loopback"),
        ('listeners = [{ listen = "0.0.0.0:8714" }]', "beyond loopback"),
        ('listen = ":8713"\ncert_file = "c"', "nobody could use"),
        ('listen = ":8713"\ninsecure = true', "nobody could use"),
        ('listen = ":8713"\ncert_file = "c"\nanonymous = ["read"]', "remove anonymous"),
        ('listen = "8713"', "not an address"),
        ('listeners = [{ listen = "localhost:8713" }]', "two listeners"),
        ('clients = [{ rights = ["read"] }]', "exactly one of"),
        ('clients = [{ rights = ["read"], common_name = "a" }]', "needs a listener with a client_ca_file"),
    ],
)
def test_a_policy_that_is_open_by_mistake_is_refused(keys, cause):
    with pytest.raises(BadInput, match=cause):
        parse_policy(f"[server]\n{keys}")


def test_the_default_is_loopback_and_opening_up_takes_two_keys():
    assert parse_policy("").server.address == ("127.0.0.1", 8713)
    opened = parse_policy('[server]\nlisten = ":8713"\ninsecure = true\nanonymous = ["push"]')
    assert opened.server.with_defaults(on_embedded_cluster=False).anonymous == ("push",)


def test_a_node_may_send_only_what_is_cheap_to_read(site):
    def push(body, name):
        return call(site.secure, "POST", "/v1/metrics", body, TOKENS[name], site.tls)[0]

    crowded = node_metric("n1", {f"a-namespace/{'p' * 60}-{i}": (1, "1Gi") for i in range(1000)})
    assert push(crowded, "n1") == 200
    too_large, as_yaml = json.dumps(crowded).encode() + b" " * (1 << 20), b"---\n" + json.dumps(crowded).encode()
    assert [push(body, "n1") for body in (too_large, as_yaml, b"\xff", b"[" * 10**5)] == [413, 400, 400, 400]
    assert [push(body, "push") for body in (too_large, as_yaml)] == [200, 200]
