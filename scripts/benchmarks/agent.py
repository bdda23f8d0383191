"""What the node agent costs: the real program, on a made-up node of 128 CPUs and 250 pods.

It pushes every 10 s to a stand-in for the daemon, limits and suppresses 100 batch pods whose use keeps changing, and
sees a pod replaced every 5 s. The node's files are ordinary ones, which are cheaper to read than the kernel's.
"""

import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from uuid import UUID

import msgspec

from berthd.model.batch.push import BatchPod, NodeOrders, PushReply
from tests.support.node_tree import GI, NodeTree

PODS, BATCH_PODS, PINNED_PODS = 250, 100, 20
WARM_UP_SECONDS = 8
CONFIG = {
    "cpuManagerPolicy": "static",
    "memoryManagerPolicy": "Static",
    "topologyManagerPolicy": "single-numa-node",
    "kubeReserved": {"cpu": "2"},
}


def _uid(number: int) -> str:
    return str(UUID(int=number))


def _build(root: str) -> NodeTree:
    tree = NodeTree(root, cpus=128, memory_bytes=512 * GI, config=CONFIG)
    for number in range(PODS):
        qos = (
            "besteffort" if number < BATCH_PODS else "guaranteed" if number < BATCH_PODS + PINNED_PODS else "burstable"
        )
        tree.add_pod(_uid(number), "team", f"pod-{number}", qos=qos, cpu_milli=300, memory_bytes=GI)
    pinned = list(enumerate(map(_uid, range(BATCH_PODS, BATCH_PODS + PINNED_PODS)), start=20))
    tree.pin_cpus({uid: {"app": f"{core},{core + 64}"} for core, uid in pinned})
    tree.pin_memory({uid: ([core // 32], GI) for core, uid in pinned})
    return tree


def _stand_in(pushes: list[int]) -> HTTPServer:
    batch = tuple(BatchPod(_uid(number), "team", f"pod-{number}", 500, 2000, 2 * GI) for number in range(BATCH_PODS))
    reply = msgspec.json.encode(PushReply(2, NodeOrders(10, 300, batch, 65)))

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            pushes.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, format: str, *args: object) -> None:
            pass

    return HTTPServer(("127.0.0.1", 0), Handler)


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _live(tree: NodeTree, seconds: int, chance: random.Random) -> None:
    last = time.monotonic()
    for second in range(seconds):
        time.sleep(max(0.0, last + 1 - time.monotonic()))
        for uid in tree.pods:
            tree.set_use(uid, cpu_milli=chance.uniform(100, 600))
        if second % 5 == 0:
            tree.remove_pod(list(tree.pods)[-1])
            uid = _uid(chance.getrandbits(128))
            tree.add_pod(uid, "team", f"pod-{uid}", cpu_milli=300, memory_bytes=GI)
        now = time.monotonic()
        tree.advance(now - last)
        last = now


def run(quick: bool) -> None:
    chance = random.Random(0)
    pushes: list[int] = []
    # Cgroups and /run are in memory too.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root, _stand_in(pushes) as server:
        tree = _build(root)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [str(Path(sys.executable).with_name("berthd")), "agent", "--node", "n", "--enforce", *tree.flags()]
        command += ["--server", f"http://127.0.0.1:{server.server_port}"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as agent:
            try:
                _live(tree, WARM_UP_SECONDS, chance)
                pushes.clear()
                started_at, cpu_before = time.monotonic(), _cpu_seconds(agent.pid)
                _live(tree, 30 if quick else 330, chance)  # the long run fills the window
                seconds = time.monotonic() - started_at
                share = (_cpu_seconds(agent.pid) - cpu_before) / seconds
                megabytes = _peak_megabytes(agent.pid)
                limited = sum(tree.cpu_limit_milli(uid) is not None for uid in tree.pods)
            finally:
                agent.terminate()
        server.shutdown()
    if not pushes or limited != BATCH_PODS:
        raise RuntimeError(f"the agent pushed {len(pushes)} times and limited {limited} of {BATCH_PODS} pods")
    print(f"agent, {PODS} made-up pods of which {limited} are limited, over {seconds:.0f} s:")
    print(f"  {share:.2%} of a core (target: under 1%), {megabytes:.1f} MB at most (target: under 60 MB)")
    print(f"  {len(pushes)} pushes of up to {max(pushes) / 1000:.0f} kB")
