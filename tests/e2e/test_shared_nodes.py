"""berthd beside a real kube-scheduler that does not ask it."""

from tests.support.objects import node, pod
from tests.support.waiting import eventually, stays
from tests.support.workloads import running_pods, workload


def evictions(proxy):
    return [call for call in proxy.seen(r"^POST .*/eviction") if b'"All"' not in call.body]  # not the dry runs


def theirs(name, cpu, **options):
    return pod(name, cpu, schedulerName="default-scheduler", **options)


def test_a_gang_that_kube_scheduler_breaks_is_named_and_mended_without_evictions(cluster, berthd, kubelet, proxy):
    cluster.require_crd("podgroups.scheduling.volcano.sh")
    cluster.start_controllers("replicaset", "deployment")
    cluster.start_scheduler()
    cluster.create_priority_class("urgent", 1000)
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "train"}}
    members = workload("Deployment", "train", 3, pod("", 2))
    members["spec"]["template"]["metadata"]["annotations"] = {"scheduling.k8s.io/group-name": "train"}
    cluster.create(node("n1", cpu=6), group | {"spec": {"minMember": 3}}, members)
    daemon = berthd(kubeconfig=proxy.kubeconfig())
    eventually(lambda: len(running_pods(cluster)) == 3, "the gang to run")

    kubelet.hold_deletions()
    cluster.create(theirs("intruder", 2, priorityClassName="urgent"))
    eventually(lambda: daemon.status()["holds"]["reservations"], "berthd to keep out of the room that is being freed")
    kubelet.release_deletions()
    cluster.wait_bound("intruder")
    eventually(lambda: any("gang default/train is broken" in each for each in daemon.status()["problems"]))
    assert daemon.status()["neighbours"]["sharedNodes"] == {"n1": {"default-scheduler": 1}}
    eventually(lambda: cluster.events("train", "GangBroken"))
    cluster.delete("pods", "intruder")
    eventually(lambda: daemon.status()["gangs"]["broken"] == [], "the gang to be whole")
    assert (evictions(proxy), len(kubelet.terminated)) == ([], 1)


def test_evictions_stop_when_another_scheduler_keeps_taking_the_freed_room(cluster, berthd, kubelet, proxy):
    cluster.create_priority_class("high", 100)
    cluster.create_priority_class("urgent", 1000)
    hosts = [f"n{n}" for n in range(5)]
    cluster.create([node(host, cpu=2) for host in hosts], [pod(f"low-{host}", 2, on=host) for host in hosts])
    kubelet.hold_deletions()
    daemon = berthd("[preemption]\nattempts = 2", kubeconfig=proxy.kubeconfig())
    cluster.create(pod("wanted", 2, priorityClassName="high"))
    robbed = []

    def next_nomination():
        host = cluster.get("pods", "wanted")["status"].get("nominatedNodeName")
        return host not in robbed and len(evictions(proxy)) > len(robbed) and host

    for _ in range(2):
        robbed.append(eventually(next_nomination))
        cluster.create(theirs(f"thief-{robbed[-1]}", 2, on=robbed[-1], priorityClassName="urgent"))
    eventually(lambda: cluster.events("wanted", "PreemptionStopped"))
    stays(lambda: len(evictions(proxy)) == 2, "two evictions in all")
    assert daemon.metric("berthd_held_room_taken_total") == 2
    eventually(lambda: cluster.events("wanted", "RoomTaken"))
