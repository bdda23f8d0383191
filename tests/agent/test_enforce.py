import pytest
from hypothesis import given
from hypothesis import strategies as st

from berthd.agent.cgroups import Cgroups
from berthd.agent.enforce import open_enforcer
from berthd.agent.limits import MIN_CPU_MILLI, divide_budget
from berthd.agent.sample import Interval, Use
from berthd.model.batch.push import BatchPod, NodeOrders
from berthd.model.formats.errors import BadInput
from tests.agent.watched import Watched
from tests.support.node_tree import GI, write

JOB = BatchPod("job", "jobs", "job", cpu_request_milli=2000, cpu_limit_milli=3000, memory_limit_bytes=GI + 1)


def populated(tree):
    tree.add_pod("job", "jobs", "job", qos="besteffort", cpu_milli=6000)
    tree.add_pod("proxy", "kube-system", "proxy", qos="besteffort")
    tree.add_pod("web", "shop", "web", cpu_milli=1000)
    tree.add_pod("db", "shop", "db", qos="guaranteed")
    return Watched(tree).run()


def enforce(watched, *pods, percent=None):
    """With a new enforcer each time, as after a restart."""
    node = watched.node
    with open_enforcer(str(watched.tree.root / "state")) as enforcer:
        return enforcer.enforce(node.kubelet.cgroups, node.pods, NodeOrders(10, 100, pods, percent), node.latest)


def undo(watched):
    with open_enforcer(str(watched.tree.root / "state")) as enforcer:
        return enforcer.undo(watched.node.kubelet.cgroups, watched.node.pods)


def limits(tree, uid="job"):
    return tree.cpu_weight(uid), tree.cpu_limit_milli(uid), tree.memory_limit_bytes(uid)


def files(tree):
    return {path: path.read_bytes() for path in tree.cgroup.rglob("*") if path.is_file()}


def test_limits_touch_only_the_batch_pod_can_be_repeated_and_can_be_undone(any_tree):
    tree, watched = any_tree, populated(any_tree)
    before, unlimited = files(tree), limits(tree)
    assert enforce(watched, JOB).written == 3
    assert limits(tree) == (79 if tree.version == 2 else 2048, 3000, GI)
    assert {path.parent.name for path, _ in files(tree).items() - before.items()} == {
        tree.file("job", "cpu.max").parent.name
    }
    assert enforce(watched, JOB).written == 0
    assert (undo(watched).written, undo(watched).written) == (3, 0)
    assert limits(tree) == unlimited
    assert list((tree.root / "state").iterdir()) == []


def test_batch_pods_shrink_as_services_grow_and_recover_after(any_tree):
    tree, watched = any_tree, populated(any_tree)
    for web_milli, allowed_milli in [(1000, 3000), (3000, 1700), (3000, 1700), (7000, MIN_CPU_MILLI), (500, 3000)]:
        tree.set_use("web", cpu_milli=web_milli)
        enforce(watched.run(), JOB, percent=65)  # 5200m, less 500m for the system
        assert tree.cpu_limit_milli("job") == allowed_milli
    assert tree.cpu_limit_milli("proxy") is None


def test_suppression_holds_while_the_nodes_use_is_unknown(tree):
    watched = populated(tree)
    tree.set_use("web", cpu_milli=3000)
    orders, node = NodeOrders(10, 100, (JOB,), 65), watched.run().node
    with open_enforcer(str(tree.root / "state")) as enforcer:
        enforcer.enforce(node.kubelet.cgroups, node.pods, orders, node.latest)
        (tree.proc / "stat").unlink()
        enforcer.enforce(node.kubelet.cgroups, node.pods, orders, watched.read().node.latest)
    assert tree.cpu_limit_milli("job") == 1700


def test_a_running_enforcer_retries_a_refused_write_at_once_and_repairs_a_reset_soon(tree):
    watched = populated(tree)
    orders, node, limit = NodeOrders(10, 100, (JOB,)), watched.node, tree.file("job", "memory.max")
    write(tree.root / "elsewhere", "max\n")
    limit.unlink()
    limit.symlink_to(tree.root / "elsewhere")  # can be read, but is never written through
    with open_enforcer(str(tree.root / "state")) as enforcer:
        for _ in range(2):
            assert len(enforcer.enforce(node.kubelet.cgroups, node.pods, orders, node.latest).failures) == 1
        for seconds in (0, 20):
            write(limit, "max\n")
            enforcer.enforce(node.kubelet.cgroups, node.pods, orders, watched.run(seconds).node.latest)
            assert tree.memory_limit_bytes("job") == GI


def test_a_pod_left_out_of_the_orders_is_released_and_one_that_ended_is_forgotten(tree):
    watched = populated(tree)
    enforce(watched, JOB, BatchPod("proxy", "kube-system", "proxy", cpu_limit_milli=1))
    assert tree.cpu_limit_milli("proxy") == MIN_CPU_MILLI
    tree.remove_pod("job")
    assert enforce(watched, JOB).failures == []  # still listed, already gone
    assert limits(tree, "proxy") == (1, None, None)
    enforce(watched.read())
    assert list((tree.root / "state").iterdir()) == []


def test_the_kubelets_own_settings_are_never_loosened(tree):
    watched = populated(tree)
    write(tree.file("web", "cpu.max"), "25000 50000\n")
    pods = [BatchPod(uid, "shop", uid, 4000, 4000, GI) for uid in ("web", "db")]
    enforce(watched, *pods)
    assert (limits(tree, "web"), limits(tree, "db")) == ((1, 500, GI), (1, None, None))
    enforce(watched, *pods, percent=0)
    assert tree.file("web", "cpu.max").read_text() == "1000 50000\n"
    undo(watched)
    assert limits(tree, "web") == (1, 500, None)


def test_somebody_elses_write_is_corrected_and_becomes_what_undo_restores(tree):
    watched = populated(tree)
    enforce(watched, JOB)
    write(tree.file("job", "memory.max"), f"{8 * GI}\n")
    assert (enforce(watched, JOB).written, tree.memory_limit_bytes("job")) == (1, GI)
    write(tree.file("job", "cpu.weight"), "55\n")
    undo(watched)
    assert limits(tree) == (55, None, 8 * GI)


@pytest.mark.parametrize("writes", range(3))
@pytest.mark.parametrize("just_after", [False, True])
def test_undo_works_wherever_the_agent_was_killed(tree, monkeypatch, writes, just_after):
    watched = populated(tree)
    enforce(watched, JOB)
    real_set, done = Cgroups.set, []

    def dying(*arguments):
        if len(done) < writes or just_after:
            real_set(*arguments)
        if len(done) == writes:
            raise SystemExit
        done.append(arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Cgroups, "set", dying)
        enforce(watched, BatchPod("job", "jobs", "job", 500, 500, 2 * GI))
    undo(watched)
    assert limits(tree) == (1, None, None)


def test_one_bad_file_is_reported_and_the_others_are_set(tree):
    watched = populated(tree)
    tree.file("job", "cpu.weight").unlink()
    (failure,) = enforce(watched, JOB).failures
    assert "cpu.weight" in failure
    assert (tree.cpu_limit_milli("job"), tree.file("job", "cpu.weight").exists()) == (3000, False)


def test_nothing_is_written_that_could_not_be_undone(tree):
    watched = populated(tree)
    (tree.root / "state/limits.json.new").mkdir(parents=True)
    assert "limits.json" in enforce(watched, JOB).failures[0]
    assert limits(tree) == (1, None, None)


def test_a_second_enforcer_and_a_damaged_journal_are_refused(tree):
    watched = populated(tree)
    with open_enforcer(str(tree.root / "state")), pytest.raises(BadInput, match="another agent"):
        undo(watched)
    write(tree.root / "state/limits.json", '{"job": {"cpu-quota": {"orig')
    with pytest.raises(BadInput, match=r"limits\.json"):
        undo(watched)


def divided(budget_milli, pods):
    """`pods` are (request, limit, use)."""
    batch = [BatchPod(str(index), "a", "p", request, limit) for index, (request, limit, _) in enumerate(pods)]
    uses = {str(index): Use(use, 0) for index, (*_, use) in enumerate(pods)}
    return list(divide_budget(batch, budget_milli, Interval(0, 5, 8, Use(0, 0), uses)).values())


@pytest.mark.parametrize(
    ("pods", "shares"),
    [
        pytest.param([(1000, None, 4000), (3000, None, 4000)], [1010, 3010], id="by request"),
        pytest.param([(1000, None, 4000), (3000, 500, 500)], [3520, 500], id="a limit leaves the rest to others"),
        pytest.param([(1000, None, 4000), (3000, None, 50)], [3910, 110], id="so does idleness"),
        pytest.param([(1000, None, 0), (1000, None, 0)], [2010, 2010], id="what nobody needs is still handed out"),
    ],
)
def test_dividing_the_budget(pods, shares):
    assert divided(4020, pods) == shares


@given(
    st.floats(0, 1e6),
    st.lists(st.tuples(st.integers(0, 10**5), st.none() | st.integers(1, 10**5), st.none() | st.floats(0, 1e5))),
)
def test_shares_use_up_the_budget_and_never_pass_it_or_a_limit(budget_milli, pods):
    shares = divided(budget_milli, pods)
    ceilings = [max(limit or 10**9, MIN_CPU_MILLI) for _, limit, _ in pods]
    assert all(MIN_CPU_MILLI <= share <= ceiling for share, ceiling in zip(shares, ceilings, strict=True))
    assert min(budget_milli, sum(ceilings)) - len(pods) <= sum(shares)
    assert sum(shares) <= max(budget_milli + 1e-3, MIN_CPU_MILLI * len(pods))
