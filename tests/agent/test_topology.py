import json
import shutil

import pytest

from berthd.agent.kubelet import Kubelet
from berthd.model.topology import NODE_TOPOLOGIES
from tests.agent.watched import Watched
from tests.support.node_tree import GI, NodeTree, write

STATIC = {
    "cpuManagerPolicy": "static",
    "cpuManagerPolicyOptions": {"full-pcpus-only": "true", "strict-cpu-reservation": "false"},
    "memoryManagerPolicy": "Static",
    "topologyManagerPolicy": "restricted",
    "topologyManagerScope": "pod",
    "reservedSystemCPUs": "0,4",
}
HEADER = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
GPU = "nvidia.com/gpu"


@pytest.fixture
def tree(tmp_path):
    tree = NodeTree(tmp_path, config=STATIC)
    tree.add_pod("db", "shop", "db", qos="guaranteed")
    tree.add_pod("web", "shop", "web")
    tree.pin_cpus({"db": {"init": "2", "app": "2,6"}})
    tree.pin_memory({"db": ([1], 4 * GI)})
    return tree


def memory(free):
    return {"memory": {"allocatable": str(15 * GI), "free": str(free * GI)}}


def accepted(watched):
    report = NODE_TOPOLOGIES.read(json.dumps(watched.item("NodeTopology")).encode())
    assert report.problem == ""
    return watched.spec


def test_a_whole_report(tree):
    assert accepted(Watched(tree)) == {
        "kubelet": {
            "topologyPolicy": "restricted",
            "topologyScope": "pod",
            "cpuPolicy": "static",
            "memoryPolicy": "Static",
            "options": ["full-pcpus-only"],
        },
        "cpus": [{"id": cpu, "core": cpu % 4, "socket": cpu % 4 // 2, "zone": cpu % 4 // 2} for cpu in range(8)],
        "reservedCpus": "0,4",
        "freeCpus": "1,3,5,7",
        "zones": [
            {"id": 0, "resources": memory(15), "distances": [10, 21]},
            {"id": 1, "memoryGroup": [1], "resources": memory(11), "distances": [21, 10]},
        ],
        "podUids": ["db", "web"],
        "podAllocations": [{"uid": "db", "cpus": "2,6", "zones": [{"id": 1, "resources": {"memory": str(4 * GI)}}]}],
        "observedAt": "2027-01-15T08:00:00.000000Z",
    }


def test_what_the_kubelet_still_records_for_an_ended_pod_is_free(tree):
    tree.pin_memory({"db": ([0, 1], 20 * GI), "web": ([0, 1], 2 * GI)})
    watched = Watched(tree)
    assert [zone["resources"] for zone in accepted(watched)["zones"]] == [memory(0), memory(8)]
    tree.remove_pod("db")
    spec = accepted(watched.read())
    assert (spec["freeCpus"], spec["podUids"]) == ("1-3,5-7", ["web"])
    assert [(zone["resources"], zone["memoryGroup"]) for zone in spec["zones"]] == [
        (memory(15), [0, 1]),
        (memory(13), [0, 1]),
    ]
    tree.remove_pod("web")
    assert all("memoryGroup" not in zone for zone in accepted(watched.read())["zones"])


@pytest.mark.parametrize("listing", [1, 2])
def test_a_pod_admitted_during_a_reading_is_neither_listed_nor_counted(tree, monkeypatch, listing):
    watched = Watched(tree)
    tree.add_pod("other", "shop", "other")
    list_pods, calls = Kubelet.pods, []

    def admit():
        tree.pin_cpus({"db": {"app": "2,6"}, "late": {"app": "3,7"}})
        tree.add_pod("late", "shop", "late", qos="guaranteed")

    def racing(kubelet):
        calls.append(kubelet)
        if len(calls) == listing == 2:
            admit()  # after the state files were read, before the second listing
        pods = list_pods(kubelet)
        if len(calls) == listing == 1:
            admit()  # after the first listing, before the state files are read
        return pods

    monkeypatch.setattr(Kubelet, "pods", racing)
    spec = watched.read().spec
    assert (spec["freeCpus"], spec["podUids"]) == ("1,3,5,7", ["db", "other", "web"])
    spec = watched.read().spec
    assert (spec["freeCpus"], spec["podUids"]) == ("1,5", ["db", "late", "other", "web"])


def test_without_cgroups_everything_is_counted_and_no_pod_is_listed(tree):
    shutil.rmtree(tree.cgroup / "kubepods.slice")
    spec = accepted(Watched(tree))
    assert (spec["freeCpus"], spec.keys() & {"podUids", "podAllocations"}) == ("1,3,5,7", set())


def test_only_a_change_is_news(tree):
    node = Watched(tree).node
    assert not node.refresh(1)
    assert not node.refresh(100)
    tree.pin_cpus({"db": {"app": "1,5"}})
    assert node.refresh(101)


def test_reserved_cpus_follow_from_the_reservations(tree):
    tree.start_kubelet({"cpuManagerPolicy": "static", "kubeReserved": {"cpu": "1500m"}, "systemReserved": {"cpu": 1}})
    spec = accepted(Watched(tree))
    assert (spec["reservedCpus"], spec["freeCpus"]) == ("0-1,4", "2-3,5-7")


def test_drop_ins_override_the_file_and_flags_override_both(tree):
    flags = ["--config", "/var/lib/kubelet/config.yaml", "--config-dir=/etc/kubelet.d", "-v", "2", "--reserved-cpus=3"]
    tree.start_kubelet(STATIC, flags)
    drop_ins = tree.root / "etc/kubelet.d"
    write(drop_ins / "10-a.conf", HEADER + "topologyManagerPolicy: best-effort\nreservedSystemCPUs: '1'\n")
    write(drop_ins / "20-b.conf", HEADER + "topologyManagerPolicy: single-numa-node\n")
    write(drop_ins / "30-c.conf", HEADER + "cpuManagerPolicyOptions: {align-by-socket: 'true'}\n")
    write(drop_ins / "40-d.conf.old", "not read")
    spec = accepted(Watched(tree))
    assert spec["reservedCpus"] == "3"
    assert spec["kubelet"]["topologyPolicy"] == "single-numa-node"
    assert spec["kubelet"]["options"] == ["align-by-socket", "full-pcpus-only"]


def test_an_edit_counts_once_the_kubelet_has_restarted(tree):
    watched = Watched(tree)
    write(tree.kubelet / "config.yaml", "half an edi")
    assert watched.read(60).spec["kubelet"]["topologyScope"] == "pod"
    tree.start_kubelet(STATIC | {"topologyManagerScope": "container"})
    assert watched.read(1).spec["kubelet"]["topologyScope"] == "container"


@pytest.mark.parametrize("who", [{"uid": 1000}, {"cgroup": "/kubepods.slice/x"}, {"cgroup": "/../../pod12ab/c"}])
def test_another_process_called_kubelet_is_ignored(tree, who):
    tree.add_process(5, ["kubelet", "--topology-manager-policy=none"], **who)
    assert Watched(tree).spec["kubelet"]["topologyPolicy"] == "restricted"


def test_the_usual_file_is_read_when_no_kubelet_runs(tree):
    shutil.rmtree(tree.proc / "701")
    assert Watched(tree).spec["kubelet"]["topologyPolicy"] == "restricted"
    (tree.kubelet / "config.yaml").unlink()
    watched = Watched(tree)
    assert watched.spec is None
    assert "--kubelet-config" in watched.lacks


def test_no_kubelet_and_a_kernel_without_numa(tree):
    for directory in (tree.proc / "701", tree.kubelet, tree.sys / "devices/system/node"):
        shutil.rmtree(directory)
    watched = Watched(tree)
    assert (accepted(watched)["freeCpus"], watched.spec["zones"]) == ("0-7", [{"id": 0}])
    assert "a kubelet" in watched.lacks


def test_a_cpu_goes_offline(tree):
    watched = Watched(tree)
    write(tree.sys / "devices/system/cpu/online", "0-6\n")
    assert accepted(watched.read())["freeCpus"] == "1,3,5"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cpu_manager_state", None, "is missing"),
        ("cpu_manager_state", "", "truncated"),
        ("cpu_manager_state", '{"policyName":"static","defaultCpuSet":"0-', "truncated"),
        ("cpu_manager_state", '{"policyName":"static","defaultCpuSet":"0","entries":{"id":"1"}}', "$.entries"),
        ("cpu_manager_state", '{"version":9,"data":"..."}', "policyName"),
        ("cpu_manager_state", '{"policyName":"none","defaultCpuSet":""}', "has policy none"),
        ("memory_manager_state", None, "is missing"),
        ("memory_manager_state", '{"policyName":"Static","machineState":{}}', "no zone"),
        ("memory_manager_state", '{"policyName":"BestEffort"}', "BestEffort"),
        ("device-plugins/kubelet_internal_checkpoint", '{"Data":{}}', "RegisteredDevices"),
        ("config.yaml", None, "No such file"),
        ("config.yaml", "", "not a KubeletConfiguration"),
        ("config.yaml", HEADER.replace("v1beta1", "v2"), "v2"),
        ("config.yaml", HEADER + "topologyManagerPolicy: restr", "restr"),
        ("config.yaml", HEADER + "a: !!int x", "not YAML"),
        pytest.param("config.yaml", "[" * 900, "nested", id="deep"),
    ],
)
def test_a_bad_file_withholds_the_topology_but_not_the_usage(tree, name, content, cause):
    path = tree.kubelet / name
    good = path.read_text() if path.exists() else None
    path.unlink() if content is None else write(path, content)
    watched = Watched(tree).run()
    assert (watched.spec, watched.use["node"]) == (None, (500, GI))
    assert str(path) in watched.lacks
    assert cause in watched.lacks
    path.unlink() if good is None else write(path, good)
    assert (watched.run(10).spec["freeCpus"], watched.lacks) == ("1,3,5,7", "")


def test_newer_state_files_with_pod_level_entries(tree):
    state = {"policyName": "static", "defaultCpuSet": "0-1,4-5", "entries": {"db": {"app": "2,6"}}}
    state |= {"podEntries": {"db": {"cpuSet": "2-3,6-7"}}, "data": "{}", "dataChecksum": 7}
    write(tree.kubelet / "cpu_manager_state", json.dumps(state))
    watched = Watched(tree)
    assert accepted(watched)["podAllocations"][0]["cpus"] == "2-3,6-7"
    tree.remove_pod("db")
    assert watched.read().spec["freeCpus"] == "1-3,5-7"


def devices(watched, resource):
    amounts = {zone["id"]: zone["resources"].get(resource) for zone in accepted(watched)["zones"]}
    return {zone: (int(each["free"]), int(each["allocatable"])) for zone, each in amounts.items() if each}


def test_free_devices_are_placed_by_their_pci_address(tree):
    for index, zone in enumerate([0, 0, 1]):
        tree.add_pci_device(f"0000:3{index}:00.0", zone, f"GPU-{index}")
    tree.add_pci_device("0000:af:02.1", 1)
    held = [("db", GPU, {0: ["GPU-0"]}), ("db", GPU, {1: ["GPU-unhealthy"]}), ("ended", GPU, {1: ["GPU-2"]})]
    tree.set_devices({GPU: ["GPU-0", "GPU-1", "GPU-2"], "intel.com/sriov": ["0000:af:02.1"]}, held)
    watched = Watched(tree)
    assert devices(watched, GPU) == {0: (1, 2), 1: (1, 2)}
    assert devices(watched, "intel.com/sriov") == {1: (1, 1)}
    assert [zone["resources"][GPU] for zone in watched.spec["podAllocations"][0]["zones"]] == ["1", "1"]


def test_other_devices_are_left_out_until_each_has_been_seen_held(tree):
    registered = {"x.io/fpga": ["a", "b"], "x.io/kvm": ["c", "d"]}
    tree.set_devices(registered, [("db", "x.io/fpga", {0: ["a"]}), ("db", "x.io/kvm", {-1: ["c"]})])
    watched = Watched(tree)
    assert devices(watched, "x.io/fpga") == devices(watched, "x.io/kvm") == {}
    assert ("x.io/fpga" in watched.lacks, "x.io/kvm" in watched.lacks) == (True, False)
    tree.set_devices(registered, [("db", "x.io/fpga", {1: ["b"]})])
    assert devices(watched.read(), "x.io/fpga") == {0: (1, 1), 1: (0, 1)}
    assert watched.lacks == ""


def test_the_newest_checkpoints_keep_pod_level_entries_only_inside_their_data(tree):
    tree.pin_cpus({"db": {"app": "2,6"}})
    tree.pin_memory({"db": ([1], GI)})
    block = {"numaAffinity": [1], "type": "memory", "size": GI}
    for name, entry in ("cpu", {"cpuSet": "2-3,6-7"}), ("memory", {"memoryBlocks": [block]}):
        path = tree.kubelet / f"{name}_manager_state"
        outer = json.loads(path.read_text()) | {"entries": {}}
        write(path, json.dumps(outer | {"data": json.dumps(outer | {"podEntries": {"db": entry}})}))
    (held,) = accepted(Watched(tree))["podAllocations"]
    assert (held["cpus"], held["zones"]) == ("2-3,6-7", [{"id": 1, "resources": {"memory": str(GI)}}])


@pytest.mark.parametrize(
    ("drop_in", "flag", "policy", "options"),
    [
        pytest.param("topologyManagerPolicy: null", "", "none", ["full-pcpus-only"], id="null removes a setting"),
        pytest.param("cpuManagerPolicyOptions: {full-pcpus-only: null}", "", "restricted", [], id="or one option"),
        pytest.param("cpuManagerPolicyOptions:", "", "restricted", [], id="or all options"),
        pytest.param(
            "featureGates: {PodLevelResourceManagers: true}",
            "--feature-gates=Other=true",
            "restricted",
            ["PodLevelResourceManagers", "full-pcpus-only"],
            id="the flag adds to the feature gates",
        ),
    ],
)
def test_drop_ins_are_merge_patches(tree, drop_in, flag, policy, options):
    tree.start_kubelet(STATIC, ["--config=/var/lib/kubelet/config.yaml", "--config-dir=/etc/kubelet.d", flag])
    write(tree.root / "etc/kubelet.d/10-a.conf", f"{HEADER}{drop_in}\n")
    kubelet = accepted(Watched(tree))["kubelet"]
    assert (kubelet["topologyPolicy"], kubelet["options"]) == (policy, options)
