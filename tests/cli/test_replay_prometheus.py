"""`berthd replay` on a real Prometheus's history, fetched and saved."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from berthd.model.formats.times import format_time
from tests.support.commands import berthd
from tests.support.prometheus import PASSWORD, USER, get, prometheus

GI = 1 << 30
START = 1_780_272_000
END = START + 10 * 3600
SCRAPES = range(START - 600 + 7, END + 600, 60)


def cgroup(cores, memory_bytes, **labels):
    """A cgroup in steady use, as cAdvisor exports it. `cores` and `memory_bytes` may depend on the time."""
    cores_at, bytes_at = ((use if callable(use) else lambda at, use=use: use) for use in (cores, memory_bytes))
    seconds = [(at, sum(60 * cores_at(before) for before in range(SCRAPES[0], at, 60))) for at in SCRAPES]
    return [
        ("container_cpu_usage_seconds_total", labels, seconds),
        ("container_memory_working_set_bytes", labels, [(at, bytes_at(at)) for at in SCRAPES]),
    ]


def history():
    """On n1, of 32 CPUs and 128Gi, the service uses 8 and 32Gi, the system 2 and 4Gi, and a batch pod 10 and 16Gi."""
    n1 = {"node": "n1", "instance": "10.0.0.1:10250", "cluster": "prod"}
    web = n1 | {"namespace": "shop", "pod": "web-0", "id": "/kubepods/burstable/pod1"}
    job = n1 | {"namespace": "spark", "pod": "exec-0", "id": "/kubepods/besteffort/pod2"}
    n2 = {"instance": "n2", "cluster": "test"}

    def unreadable_once(at):
        return "NaN" if START + 3600 < at <= START + 3900 else 8 * GI

    all_series = [
        *cgroup(6, 24 * GI, **web, container="app"),
        *cgroup(6, 24 * GI, **web, container="app", service="a second scrape"),
        *cgroup(2, 8 * GI, **web, container="sidecar"),
        *cgroup(8, 32 * GI, **web),
        *cgroup(0, 1 << 20, **web, container="POD"),
        *cgroup(10, 16 * GI, **job, container="app"),
        *cgroup(20, 52 * GI, **n1, id="/"),
        *cgroup(1, unreadable_once, **n2, namespace="shop", pod="db-0", container="db", id="/kubepods/pod3"),
    ]
    constants = [
        ("machine_cpu_cores", n1, 32),
        ("machine_memory_bytes", n1, 128 * GI),
        ("machine_cpu_cores", n2, 10),
        ("machine_memory_bytes", n2, 40 * GI),
        ("kube_pod_container_resource_requests", web | {"container": "app", "resource": "cpu"}, 10),
        ("kube_pod_container_resource_requests", web | {"container": "sidecar", "resource": "cpu"}, 4),
    ]
    return all_series + [(name, labels, [(at, value) for at in SCRAPES]) for name, labels, value in constants]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It refuses a query over six hours, which is the first piece that berthd asks for."""
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "password").write_text(f"{PASSWORD}\n")
    with prometheus(folder, history(), "--query.max-samples=400") as (url, ca_path):
        yield url, ca_path, folder / "password"


def replay(server, *flags):
    url, ca_path, password_path = server
    access = "--certificate-authority", ca_path, "--user", USER, "--password-file", password_path
    period = "--since", "10h", "--until", format_time(END)
    return berthd("replay", "--prometheus", url, *access, *period, "-o", "json", *flags)


def offers(result):
    return [round(result["policy"][resource]["offeredPercent"], 1) for resource in ("cpu", "memory")]


def test_each_service_counts_once_and_batch_pods_not_at_all(server):
    url, ca_path, _ = server
    whole = {"query": "container_memory_working_set_bytes", "start": START, "end": START + 6 * 3600, "step": 300}
    assert get(f"{url}/api/v1/query_range", ca_path, **whole).status == 422
    result = replay(server, "--selector", '{cluster="prod"}').json
    assert (result["nodes"], result["samples"], result["samplesWithGaps"]) == (1, 120, 0)
    assert offers(result) == [round(60 - 100 * 10 / 32, 1), round(65 - 100 * 36 / 128, 1)]
    assert not any("--system-use" in note for note in result["madeUp"])


def test_nan_is_a_gap_and_the_instance_names_a_node_that_has_no_label(server):
    result = replay(server, "--selector", 'cluster="test"').json
    assert (result["nodes"], result["samples"], result["samplesWithGaps"]) == (1, 119, 1)
    assert offers(result) == [40, 40]


def test_requests_come_from_kube_state_metrics(server, tmp_path):
    (tmp_path / "berthd.toml").write_text('[batch]\nenable = true\ncpu_calculate_policy = "maxUsageRequest"')
    result = replay(server, "--selector", 'cluster="prod"', "--config", tmp_path / "berthd.toml").json
    assert offers(result)[0] == 10


def test_saved_answers_are_read_together(server, tmp_path):
    url, ca_path, _ = server
    counters = 'container_cpu_usage_seconds_total{pod="web-0",container=~"app|sidecar",service=""}'
    queries = {
        "cpu.json": f"sum by (node, namespace, pod) (rate({counters}[5m]))",
        "memory.json": 'container_memory_working_set_bytes{pod="web-0"}',
    }
    for name, query in queries.items():
        answer = get(f"{url}/api/v1/query_range", ca_path, query=query, start=START, end=START + 3600, step=300)
        (tmp_path / name).write_bytes(answer.data)
    flags = "--node-size", "32,128Gi", "--system-use", "2,4Gi", "-o", "json"
    saved = berthd("replay", *(tmp_path / name for name in queries), *flags).json
    assert offers(saved) == offers(replay(server, "--selector", 'cluster="prod"').json)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        pytest.param(("--user", "stranger"), "answered 401; give valid credentials", id="wrong user"),
        pytest.param(("--certificate-authority", ""), "name its CA with --certificate-authority", id="unknown CA"),
        pytest.param(("--selector", 'cluster="none"'), "with a pod label that matches --selector", id="no series"),
        pytest.param(("--selector", "cluster=prod"), "is not a list of label matchers", id="bad selector"),
        pytest.param(("--selector", 'node=~"("'), "answered 400: Prometheus answered with an error", id="bad regex"),
        pytest.param(("--since", "a week"), "is not a duration", id="bad period"),
        pytest.param(("--header", "X: a\r\nY: b"), "--header must be like", id="two headers in one"),
        pytest.param(("--prometheus", "https://u:secret@127.0.0.1"), "may not hold credentials", id="password in URL"),
    ],
)
def test_a_failure_names_its_cause(server, flags, message):
    refusal = replay(server, *flags).refusal
    assert message in refusal and "secret" not in refusal


def test_only_the_given_credentials_are_sent_and_no_redirect_is_followed(tmp_path, monkeypatch):
    seen = []

    class Redirecting(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.headers["Authorization"], self.headers["X-Scope-OrgID"]))
            self.send_response_only(302)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    (tmp_path / "token").write_text("for-prometheus\n")
    (tmp_path / "other").write_text("for-berthd\n")
    monkeypatch.setenv("BERTHD_TOKEN_FILE", str(tmp_path / "other"))
    with HTTPServer(("127.0.0.1", 0), Redirecting) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            for flags in ((), ("--token-file", tmp_path / "token", "--header", "X-Scope-OrgID: a")):
                ran = berthd("replay", "--prometheus", f"http://127.0.0.1:{proxy.server_port}", *flags)
                assert "answered 302" in ran.refusal
        finally:
            proxy.shutdown()
    assert seen == [(None, None), ("Bearer for-prometheus", "a")]
