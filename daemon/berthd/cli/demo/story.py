"""The demo's story. It feeds the daemon over HTTP, and prints only what the daemon then did."""

import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

import aiohttp
import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import RUNS, WAITING
from berthd.cli.demo import objects
from berthd.decide.batch import figures, itemize
from berthd.decide.filters.numa import predicted_cpusets
from berthd.decide.moves.history import recorded_moves
from berthd.decide.placement.reservations import describe
from berthd.explain.claims import devices_of_pod
from berthd.model.formats.quantity import BATCH_CPU
from berthd.model.pod import PODS, Pod

T = TypeVar("T")

_PATIENCE_SECONDS = 60


def _say(text: str) -> None:
    print(textwrap.fill(text, 110, initial_indent="   ", subsequent_indent="       "), flush=True)


async def _until(condition: Callable[[], T | None]) -> T:
    with anyio.fail_after(_PATIENCE_SECONDS):
        while not (value := condition()):
            await anyio.sleep(0.02)
    return value


class Story:
    def __init__(self, hub: Hub, http: aiohttp.ClientSession) -> None:
        self._hub, self._http = hub, http

    async def tell(self) -> None:
        await _until(lambda: self._hub.leading)
        chapters = {
            "NUMA placement": self._numa,
            "Batch capacity": self._batch,
            "Queue preemption": self._preemption,
            "Rescheduling": self._rescheduling,
            "A gang waits, reserves and starts": self._gang,
            "Shared GPUs": self._devices,
        }
        for number, (title, chapter) in enumerate(chapters.items(), 1):
            print(f"\n{number}. {title}")
            await chapter()

    async def report_usage(self) -> None:
        await self._post("/v1/metrics", objects.usage("shared-1", {"shop/api-0": 3, "shop/api-1": 2}))

    async def _post(self, path: str, body: Any) -> None:
        async with self._http.post(path, json=body, raise_for_status=True):
            pass

    def _pods(self, prefix: str) -> list[Pod]:
        pods = self._hub.snapshot.objects(PODS).values()
        return sorted((pod for pod in pods if pod.key.startswith(prefix)), key=lambda pod: pod.key)

    async def _show_fate_of(self, prefix: str) -> None:
        await _until(lambda: all(pod.node or pod.uid in self._hub.read(WAITING) for pod in self._pods(prefix)))
        for pod in self._pods(prefix):
            if pod.node:
                _say(
                    f"{pod.key} runs on {pod.node}"
                    + "".join(f", CPUs {cpuset}" for cpuset in predicted_cpusets(pod).values())
                    + "".join(f", {one.device}" for claim in devices_of_pod(pod).values() for one in claim)
                )
            else:
                _say(f"{pod.key} waits: {self._hub.read(WAITING)[pod.uid].refusal}")

    async def _numa(self) -> None:
        _say("telco-1 has two zones of 14 usable CPUs. Three pods each want 8 exclusive CPUs within one zone.")
        pods = [objects.pod(f"telco/upf-{i}", "telco", objects.exclusive(8)) for i in range(3)]
        await self._post("/v1/objects", [objects.node("telco-1", 32), objects.two_zones("telco-1"), *pods])
        await self._show_fate_of("telco/")

    async def _batch(self) -> None:
        _say("Services have requested all 32 CPUs of shared-1, and its report says that they use 5.")
        services = [objects.pod(f"shop/api-{i}", "shared", objects.requests(16), on="shared-1") for i in range(2)]
        await self._post("/v1/objects", [objects.node("shared-1", 32), *services])
        await self.report_usage()
        state = await _until(
            lambda: ((now := self._hub.snapshot.state("shared-1")) and now.free(BATCH_CPU) and now) or None
        )
        verdict = figures(state, self._hub.policy, self._hub.started_at)
        terms = (
            ", ".join(f"{term.name} {term.amount:+}m" for term in itemize(verdict.terms[0]) if term.amount)
            if verdict.terms
            else ""
        )
        _say(f"shared-1 now offers {state.free(BATCH_CPU)}m of batch CPU: {terms}. Three batch pods want 6000m each.")
        await self._post("/v1/objects", [objects.pod(f"data/etl-{i}", "shared", objects.batch(6)) for i in range(3)])
        await self._show_fate_of("data/")

    async def _preemption(self) -> None:
        _say("The queues research and search are guaranteed 8 CPUs each. research has borrowed all 16; search needs 8.")
        size = objects.requests(4)
        borrowers = [objects.pod(f"research/train-{i}", "team", size, "team-1", "root.research") for i in range(4)]
        owners = [objects.pod(f"search/index-{i}", "team", size, queue="root.search") for i in range(2)]
        await self._post("/v1/objects", [objects.node("team-1", 16), *borrowers, *owners])
        await _until(lambda: all(pod.node for pod in self._pods("search/")))
        history = self._hub.histories.events
        for event in history.read(0, history.next_id):
            if event.subject.key.startswith("research/") and event.reason == "Informational":
                _say(f"{event.subject.key} is evicted, with the Event: {event.note}")
        await self._show_fate_of("search/")
        _say(f"research keeps {len(self._pods('research/'))} pods of 4 CPUs.")

    async def _rescheduling(self) -> None:
        _say("Six replicas lie over four nodes of 8 CPUs, and their budget allows one disruption at a time.")
        nodes = [objects.node(f"web-{i}", 8) for i in range(1, 5)]
        pods = [objects.pod(f"shop/web-{i}", "web", objects.requests(2), on=f"web-{i % 4 + 1}") for i in range(6)]
        await self._post("/v1/objects", [*nodes, *pods, *objects.replica_set_with_budget("shop/web", len(pods))])
        await self._post("/v1/reschedule/pack", None)
        await _until(lambda: any(run.finished_at for run in self._hub.read(RUNS)))
        for move in recorded_moves(self._hub.snapshot):
            _say(f"{move.pod} moved from {move.source} to {move.to}, which was held for it first: {move.phase}.")
        empty = [state.node.name for state in self._hub.snapshot.states if not state.pods]
        _say(f"Now empty: {', '.join(empty)}.")

    async def _gang(self) -> None:
        _say("A gang needs both nodes of 8 CPUs whole. Each runs a job of 4 CPUs that may take 10 more minutes.")
        nodes = [objects.node(f"train-{i}", 8) for i in (1, 2)]
        running = [objects.job_pod(f"ml/tune-{i}", 4, f"train-{i}", deadline_seconds=600) for i in (1, 2)]
        members = [objects.job_pod(f"ml/llm-{i}", 8, gang="llm") for i in (0, 1)]
        await self._post("/v1/objects", [*nodes, *running, objects.pod_group("ml/llm", 2), *members])
        await self._show_fate_of("ml/llm-0")
        await _until(lambda: (lent := self._hub.snapshot.lent) and lent.placeholders[0].namespace == "ml")
        _say(f"{describe(await _until(lambda: self._hub.snapshot.lent))}.")
        _say("Two more pods of 4 CPUs arrive. One has a deadline of 5 minutes, and the other has none.")
        await self._post(
            "/v1/objects", [objects.job_pod("ml/new-long", 4), objects.job_pod("ml/new-short", 4, deadline_seconds=300)]
        )
        await self._show_fate_of("ml/new-")
        _say("The jobs end.")
        ended = [objects.succeeded(pod.key, 4, pod.node) for pod in self._pods("ml/") if pod.node]
        await self._post("/v1/objects", ended)
        await _until(lambda: all(pod.node for pod in self._pods("ml/llm-")))
        await self._show_fate_of("ml/llm-")

    async def _devices(self) -> None:
        _say("gpu-1 has two GPUs of 80Gi. Four models claim 40Gi, 40Gi, 60Gi and 40Gi of one GPU each.")
        sizes = enumerate(("40Gi", "40Gi", "60Gi", "40Gi"))
        models = [made for number, size in sizes for made in objects.gpu_pod(f"serve/model-{number}", size)]
        await self._post("/v1/objects", [objects.node("gpu-1", 16), *objects.shareable_gpus("gpu-1", 2), *models])
        await self._show_fate_of("serve/")
