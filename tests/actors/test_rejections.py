from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node
from tests.support.topology import aligned, node_topology


async def test_a_rejection_is_told_and_counted_and_keeps_the_shape_away_for_a_while():
    async with embedded_daemon('[numa]\nrejection_backoff = "2s"') as daemon:
        failed = aligned("refused", 4, on="n1") | {"status": {"phase": "Failed", "reason": "TopologyAffinityError"}}
        await daemon.put(node("n1", 16), node_topology("n1"), node("n2", 1), node_topology("n2", "0-99"))
        await daemon.put(failed, aligned("p", 4))

        def notes(reason):
            events = daemon.objects("events.events.k8s.io").values()
            return [event["note"] for event in events if event["reason"] == reason]

        (note,) = await until(lambda: notes("KubeletRejected"))
        assert "on n1 rejected the pod with TopologyAffinityError" in note
        await until(lambda: any("rejected a pod of this shape" in each for each in notes("FailedScheduling")))
        await until(lambda: daemon.bound().get("default/p") == "n1")
        async with daemon.http.get("/metrics") as reply:
            assert 'berthd_kubelet_rejections_total{reason="TopologyAffinityError"} 1.0' in await reply.text()
        assert "node n2 takes no aligned pods: its NodeTopology contradicts" in str(await daemon.get("/v1/status"))
