import subprocess

from tests.agent.test_push import BERTHD
from tests.support.embedded import embedded_daemon, until
from tests.support.node_tree import GI, NodeTree
from tests.support.objects import node, pod

POLICY = """
[batch]
enable = true
metric_report_interval_seconds = 1
metric_aggregate_duration_seconds = 2

[relief]
suppress_cpu_percent = 65
"""


async def test_the_daemon_offers_what_the_agent_measures_and_the_agent_limits_what_the_daemon_names(tmp_path):
    tree = NodeTree(tmp_path)
    job = pod("job", on="n")
    job["metadata"] |= {"uid": "job", "labels": {"koordinator.sh/qosClass": "BE"}}
    asks = {"kubernetes.io/batch-cpu": "1500", "kubernetes.io/batch-memory": "1Gi"}
    job["spec"]["containers"][0]["resources"] = {"requests": asks, "limits": asks}
    async with embedded_daemon(POLICY) as daemon:

        def offered_bytes():
            return daemon.objects("nodes")["n"]["status"]["allocatable"].get("kubernetes.io/batch-memory")

        await daemon.put(node("n"))
        command = [*BERTHD, "agent", "--node", "n", "--server", daemon.url, "--enforce", *tree.flags()]
        with tree.running(), subprocess.Popen(command) as agent:
            try:
                assert int(await until(offered_bytes, 60)) == 32 * GI - int(32 * GI * 0.35) - GI
                await daemon.put(job)
                tree.add_pod("job", "default", "job", qos="besteffort", cpu_milli=4000)
                await until(lambda: (tree.cpu_limit_milli("job"), tree.memory_limit_bytes("job")) == (1500, GI), 60)
                tree.set_use(cpu_milli=6000)
                await until(lambda: tree.cpu_limit_milli("job") == 10, 60)
            finally:
                agent.terminate()
