"""The read API, and that its OpenAPI description and its page in the manual are true."""

from functools import partial

import anyio
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from jsonschema import Draft202012Validator

from berthd.web.api.openapi import describe_api
from berthd.web.api.single_flight import SingleFlight
from tests.support import showcase
from tests.support.calls import all_routes
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.usage import node_metric


async def routes():
    return all_routes()


ROUTES = anyio.run(routes)
DESCRIPTION = describe_api(ROUTES)
EXAMPLES = {
    "/v1/podgroups/{namespace}/{name}": ["/v1/podgroups/lab/llm"],
    "/v1/nodes/{name}": ["/v1/nodes/telco-1", "/v1/nodes/shared-1", "/v1/nodes/shared-2"],
    "/v1/queues/{name}": ["/v1/queues/root", "/v1/queues/search"],
    "/v1/pods/{namespace}/{name}": [
        f"/v1/pods/{key}" for key in ("telco/upf-0", "telco/upf-2", "data/etl-1", "lab/train-1", "shop/web-2")
    ],
}
JSON_READS = [path for path, each in DESCRIPTION["paths"].items() if "get" in each and path.startswith("/v1/")]


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    with showcase.showcase(tmp_path_factory.mktemp("daemon")) as running:
        yield running


def check(path, status, body):
    """Against the description, which must name every key too."""
    schemas = {
        name: schema
        if name.endswith("Status") or "properties" not in schema
        else schema | {"additionalProperties": False}
        for name, schema in DESCRIPTION["components"]["schemas"].items()
    }
    responses = DESCRIPTION["paths"][path]["get"]["responses"]
    schema = responses.get(str(status), responses["default"])["content"]["application/json"]["schema"]
    Draft202012Validator(schema | {"components": {"schemas": schemas}}).validate(body)


def test_the_served_description_has_every_route_with_its_right(shown):
    paths = shown.get("/v1/openapi.json")["paths"]
    described = {(method.upper(), path): paths[path][method]["x-right"] for path in paths for method in paths[path]}
    assert {(route.method, route.path): route.right.value for route in ROUTES} == described


@pytest.mark.parametrize("path", JSON_READS)
def test_replies_are_as_described(shown, path):
    for example in EXAMPLES.get(path, [path]):
        check(path, 200, shown.get(example))


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (path, parameter["name"], {"integer": "0", "boolean": "true", "string": "pool"}[parameter["schema"]["type"]])
        for path in JSON_READS
        for parameter in DESCRIPTION["paths"][path]["get"]["parameters"]
        if parameter["in"] == "query" and parameter["name"] != "after"
    ],
)
def test_each_described_parameter_does_something(shown, path, name, value):
    example = "/v1/pods/telco/upf-2" if path in EXAMPLES else path
    value = {"labelSelector": "absent", "like": "telco/upf-2"}.get(name, value)
    reply = shown.get(f"{example}?{name}={value}")
    check(path, 200, reply)
    assert reply != shown.get(example)


@pytest.mark.parametrize(
    ("path", "target", "status", "message"),
    [
        ("/v1/nodes/{name}", "/v1/nodes/telco", 404, "there is no node 'telco'; did you mean telco-1?"),
        ("/v1/pods/{namespace}/{name}", "/v1/pods/x/api-0", 404, "did you mean shop/api-0?"),
        ("/v1/nodes", "/v1/nodes?labelSelector=a+in+b", 400, "cannot read the label selector"),
        ("/v1/pending", "/v1/pending?limit=-1", 400, "limit: '-1' is not a count"),
        ("/v1/events", "/v1/events?warnings=maybe", 400, "neither true nor false"),
    ],
)
def test_refusals(shown, path, target, status, message):
    answered, body = shown.call("GET", target)
    assert answered == status
    assert message in body["error"]
    check(path, status, body)


def test_totals_are_the_sum_of_the_rows(shown):
    totals, rows = shown.get("/v1/totals"), shown.get("/v1/nodes")["items"]
    for key in ("cpuMilli", "memoryBytes"):
        assert totals[key] == {name: sum(row[key][name] or 0 for row in rows) for name in totals[key]}
    assert totals["cpuMilli"] == {
        "allocatable": 112_000,
        "requested": 46_000,
        "used": 5200,
        "batchOffered": 14_000,
        "batchRequested": 8000,
    }


async def test_a_plan_shows_the_push_that_has_just_returned():
    async with embedded_daemon("[batch]\nenable = true") as daemon:
        await daemon.put(node("n1", 100))
        for system_cores in range(1, 20):
            async with daemon.http.post("/v1/metrics", json=node_metric("n1", system=(system_cores, "1Gi"))):
                pass
            assert (await daemon.get("/v1/plan"))["batch"]["n1"]["cpuMilli"] == 60_000 - 1000 * system_cores


async def test_a_cursor_gives_each_event_once():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n1"))
        cursor = "from.before-a-restart"
        for name in ("a", "b"):
            await daemon.put(pod(name))
            with anyio.fail_after(30):
                while not (reply := await daemon.get(f"/v1/events?after={cursor}"))["items"]:
                    await anyio.sleep(0.01)
            assert [each["subject"] for each in reply["items"]] == [f"default/{name}"]
            cursor = reply["cursor"]


@pytest.mark.parametrize("role", ["standby", "dry run"])
async def test_a_daemon_that_writes_nothing_explains_too(role):
    async with embedded_daemon(dry_run=role == "dry run") as daemon:
        if role == "standby":
            daemon.hub.gate.close()
        await daemon.put(node("n1", 4), pod("small", 3), pod("large", 5))
        await until(lambda: role == "standby" or daemon.hub.status("pending").details["pods"])
        small, large = [await daemon.get(f"/v1/pods/default/{name}") for name in ("small", "large")]
        pending = await daemon.get("/v1/pending")
        assert daemon.bound() == {}
    assert (small["node"], small["fits"], large["state"], large["fits"]) == ("n1", ["n1"], "pending", [])
    assert "insufficient cpu" in large["why"]
    assert [each["pod"] for each in pending["items"]] == ["default/large"]


async def test_readers_at_once_share_the_work_and_only_some_accept_an_old_answer():
    runs = []

    def slow_work(session):
        runs.append(session)
        for _ in range(100_000):
            yield
        return len(runs)

    async def ask(**headers):
        async with client.get("/", headers=headers) as reply:
            return await reply.json()

    async with embedded_daemon() as daemon:
        app = web.Application()
        app.router.add_get("/", partial(SingleFlight(daemon.hub).reply, work=slow_work))
        async with TestClient(TestServer(app)) as client:
            async with anyio.create_task_group() as readers:
                for _ in range(50):
                    readers.start_soon(ask)
            assert len(runs) < 10
            fresh = await ask()
            assert await ask(**{"Cache-Control": "max-stale"}) == fresh
            assert await ask() == fresh + 1


def test_an_emptied_node_ranks_last_and_no_score_shows_the_bonus_behind_that(shown):
    kept, emptied = shown.get("/v1/pods/shop/web-0")["best"]
    assert [(row["node"], row["lastResort"]) for row in (kept, emptied)] == [("web-1", False), ("web-2", True)]
    assert 0 < kept["total"] < emptied["total"] < 10_000
