"""Queue objects in the running daemon: changes take effect, statuses are written, and faults are reported."""

import json
from collections import Counter

import pytest
import yaml

from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node
from tests.support.shares import KOORDINATOR, koordinator_quota, queued, volcano_config, volcano_queue

pytestmark = pytest.mark.anyio

QUEUES = "queues.scheduling.volcano.sh"


def bound_by_queue(daemon):
    return Counter(key.removeprefix("default/")[0] for key in daemon.bound())


async def test_volcano_queues_are_followed_and_their_status_is_written(tmp_path):
    (tmp_path / "volcano.conf").write_text(yaml.safe_dump(volcano_config()))
    policy = '[queues]\nobjects = "volcano"\nvolcano_config = "volcano.conf"'
    async with embedded_daemon(policy, tmp_path / "policy.toml") as daemon:

        def allocated():
            return {name: found["status"].get("allocated") for name, found in daemon.objects(QUEUES).items()}

        await daemon.put(node("n", 8), volcano_queue("a"), volcano_queue("b", state="Closed"), volcano_queue("c"))
        await daemon.put(*(queued(f"{name}{n}", name, memory="512Mi") for name in "ab" for n in range(8)))
        await until(lambda: allocated()["a"] == {"cpu": "8", "memory": "4Gi", "pods": "8"})
        await daemon.put(volcano_queue("b"), volcano_queue("c"), *(queued(f"c{n}", "c") for n in range(8)))
        # The victims have no controller, so each lowers a's demand. The last share is rounded up past its cap.
        await until(lambda: sorted(bound_by_queue(daemon).values()) == [2, 3, 3])
        for key in daemon.objects("pods").keys() - {"default/a0"}:
            daemon.delete("pods", key)
        await until(lambda: allocated()["b"] == {"cpu": "0", "memory": "0"})


async def test_an_invalid_quota_is_reported_once_and_until_it_is_mended():
    async with embedded_daemon('[queues]\nobjects = "koordinator"') as daemon:

        def events():
            found = daemon.objects("events.events.k8s.io").values()
            return [(event["regarding"]["name"], event["note"]) for event in found if event["reason"] == "InvalidQueue"]

        good = koordinator_quota("a", 1, {"cpu": 8, "nvidia.com/gpus": 1})
        await daemon.put(node("n", 8, resources={"nvidia.com/gpu": "1"}), good, koordinator_quota("b", 4, 2))
        await daemon.put(queued("a0", "a", 2), queued("b0", "b"))
        problem = "spec.min (cpu 4) exceeds spec.max (2)"
        assert await until(events) == [("b", f"{problem}; its queue takes no new pods")]
        misspelt = (
            "queue root.a names the resource 'nvidia.com/gpus', which no node offers; did you mean nvidia.com/gpu?"
        )
        await until(lambda: {misspelt, f"ElasticQuota default/b: {problem}"} <= {*daemon.hub.status("queues").problems})

        def reported():
            quota = daemon.objects("elasticquotas.scheduling.sigs.k8s.io")["default/a"]
            runtime = json.loads(quota["metadata"]["annotations"].get(f"{KOORDINATOR}runtime", "{}"))
            return quota.get("status", {}).get("used", {}).get("cpu"), runtime.get("cpu")

        await until(lambda: reported() == ("2", "2"))
        assert list(daemon.bound()) == ["default/a0"]
        await daemon.put(koordinator_quota("a", 1, 8), koordinator_quota("b", 2, 2))
        await until(lambda: "default/b0" in daemon.bound() and not daemon.hub.status("queues").problems)
        assert len(events()) == 1
