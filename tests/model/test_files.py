"""Object files and policies, as people save them and as they get them wrong."""

import gzip
import json
import tracemalloc

import pytest
import yaml

from berthd.model.formats.documents import load_yaml, read_text
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import read_manifests
from berthd.model.policy.load import load_policy
from tests.support.objects import REPOSITORY, node, pod

OBJECTS = [node("n"), pod("a/p")]
AS_LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
FORMS = {
    "JSON List": json.dumps(AS_LIST, indent=2),
    "JSON array": json.dumps(OBJECTS),
    "JSON documents": "\n".join(map(json.dumps, OBJECTS)),
    "YAML List": yaml.safe_dump(AS_LIST),
    "YAML documents": "---\n# nothing\n---\n" + yaml.safe_dump_all(OBJECTS),
    "YAML in flow style": yaml.safe_dump(AS_LIST, default_flow_style=True),
}


def values_in(tmp_path, data):
    (path := tmp_path / "objects").write_bytes(data if isinstance(data, bytes) else data.encode())
    return [each.read() for each in read_manifests(str(path))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(tmp_path, form, encoding):
    expected = values_in(tmp_path, FORMS["JSON List"])
    assert values_in(tmp_path, FORMS[form].replace("\n", "\r\n").encode(encoding)) == expected
    assert [expected[0].name, expected[1].key] == ["n", "a/p"]


def test_a_gzipped_file_reads_like_a_plain_one(tmp_path):
    assert values_in(tmp_path, gzip.compress(FORMS["YAML List"].encode())) == values_in(tmp_path, FORMS["JSON List"])


@pytest.mark.parametrize("literal", [False, True])
def test_yaml_gives_only_the_types_of_json(literal):
    assert load_yaml("[!!binary AA==, 2026-01-15]", "", literal) == [["AA==", "2026-01-15"]]
    for text in ("!!set {a}", "!!omap [a: b]", "!!int [a]", "!!binary {a: b}"):
        with pytest.raises(BadInput, match="line 1"):
            load_yaml(text, "", literal)


def test_literal_yaml_keeps_scalars_as_typed():
    assert load_yaml("[0042, no, 1.50, 1:30, ~]", "", literal=True) == [["0042", "no", "1.50", "1:30", None]]


@pytest.mark.parametrize(
    ("read", "size_bytes", "gzipped", "limit"),
    [
        pytest.param(read_manifests, 3 << 30, False, "2,048 MiB", id="objects"),
        pytest.param(load_policy, 17 << 20, False, "16 MiB", id="a policy"),
        pytest.param(read_text, 1 << 30, True, "16 MiB", id="a gzip bomb"),
    ],
)
def test_an_oversized_file_is_refused_without_being_held_in_memory(tmp_path, read, size_bytes, gzipped, limit):
    with (path := tmp_path / "large").open("wb") as file:
        file.write(gzip.compress(bytes(1 << 20)) * (size_bytes >> 20)) if gzipped else file.truncate(size_bytes)
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match=f"large: larger than the limit of {limit}"):
            read(str(path))
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_a_file_without_end_is_refused_at_the_limit():
    with pytest.raises(BadInput, match="larger than the limit of 16 MiB"):
        load_policy("/dev/zero")


def test_empty_keys_and_bare_times_and_numbers_are_fine(tmp_path):
    text = """
kind: Pod
metadata:
  name: p
  labels:
  creationTimestamp: 1970-01-01T00:01:00Z
spec: {containers: [{name: c, resources: {limits: {cpu: 0.5, memory: 1000}}}], tolerations: null}
"""
    (read,) = values_in(tmp_path, text)
    assert (read.created_at, read.shape.requests, read.shape.qos) == (
        60,
        {"cpu": 500, "memory": 1000, "pods": 1},
        "Guaranteed",
    )


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param('{"kind": "Pod",\n "metadata": ', "line 2, column 14: invalid JSON", id="cut short"),
        pytest.param("kind: Pod\nkind: Node\n", "line 2, column 1, at 'k': key 'kind' is repeated", id="repeated key"),
        pytest.param("metadata: {name: p}", "it has no `kind`", id="no kind"),
        pytest.param("just words", "not a Kubernetes object", id="prose"),
        pytest.param(
            json.dumps([node("n"), pod("p", "1 core")]), "item 2: Pod default/p: cpu: '1 core' is not", id="quantity"
        ),
        pytest.param(BOMB, "aliases add over", id="alias bomb"),
        pytest.param(f"a: &a {'x' * 100_000}\nb: [{'*a,' * 5000}]", "aliases add over", id="aliases of a long string"),
        pytest.param("kind: Pod\nmetadata:\n\tname: p", r"line 3, column 1, at '\\t'", id="tab"),
        pytest.param("```yaml\nkind: Pod\n```", "line 1, column 1, at '`'", id="fence"),
        pytest.param("kind: Pod\nspec:\u00a0{}\nstatus: {}", r"line 2 has '\\xa0'", id="no-break space"),
        pytest.param('{"kind": "Pod", "spec": {"priority": NaN}}', "NaN is not a number", id="NaN"),
        pytest.param("a: &a [*a]", "aliases add over", id="endless alias"),
        pytest.param("- " * 100_000 + "x", "nested deeper than 200", id="deep YAML"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep JSON"),
        pytest.param(b"kind: Pod\nname: \xe9", "line 2 is not valid UTF-8", id="Latin-1"),
    ],
)
def test_a_bad_file_names_place_and_cause(tmp_path, text, message):
    with pytest.raises(BadInput, match=f"objects: .*{message}"):
        values_in(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[scheduler]\nstratgy = 'pack'",
            r"scheduler.stratgy: unknown key \(valid here: names, .*did you mean strategy",
        ),
        (
            "[scheduler]\nstrategy = 'tight'",
            r"scheduler.strategy: unknown value 'tight' \(valid: least-fragmentation, pack, spread\)",
        ),
        ("[[numa.pools]]\nreserved_cpus = '3-1'", r"numa.pools\[0\].reserved_cpus: '3-1' is not a CPU list"),
        ("[extender]\nclaim_hold = 30", "extender.claim_hold: '30' is not a duration"),
        ("[server", "not valid TOML.*"),
    ],
)
def test_a_bad_policy_names_the_key_and_the_choices(tmp_path, text, message):
    (path := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(BadInput, match=f"policy.toml: {message}"):
        load_policy(str(path))


def test_paths_are_relative_to_the_policy(tmp_path):
    (path := tmp_path / "policy.toml").write_text('[cluster]\r\nkubeconfig = "admin.conf"\r\n', encoding="utf-16")
    assert load_policy(str(path)).cluster.kubeconfig == str(tmp_path / "admin.conf")


def test_the_shipped_policy_loads_as_it_is_and_with_every_line_switched_on(tmp_path):
    shipped = REPOSITORY / "config/berthd.toml"
    assert load_policy(str(shipped)).warnings == ()
    (tmp_path / "queues.yaml").write_text((shipped.parent / "queues.yaml").read_text())
    lines = [line[1:] if line[:1] == "#" and line[1:2].strip() else line for line in shipped.read_text().splitlines()]
    (path := tmp_path / "policy.toml").write_text("\n".join(line for line in lines if "# instead of" not in line))
    assert load_policy(str(path)).rescheduling.policies
