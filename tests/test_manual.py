"""The manual's commands run or at least parse, its samples load, its links lead somewhere, and it stays short.

Commands that need no cluster run against the demo, or on the files of `folder`, so examples must use those names.
A `text` block directly below a block of commands is what they print on a terminal, with `...` for what is left out.
"""

import json
import re
from itertools import pairwise
from urllib.request import urlopen

import click
import pytest
from click.core import ParameterSource

from berthd.cli.commands import COMMANDS
from berthd.cli.commands import berthd as root
from berthd.model.catalog import KINDS
from berthd.model.formats.documents import load_yaml
from berthd.model.policy.load import parse_policy
from berthd.model.queues.yunikorn import parse_queue_file
from scripts.performance_chart import CHART, chart
from scripts.policy_reference import PAGE, reference
from tests.support.commands import berthd
from tests.support.daemon import BERTHD
from tests.support.helm import rendered
from tests.support.manual import PAGES, anchors_of, blocks_of, commands_in, links_of, prose_of
from tests.support.objects import REPOSITORY, node, pod
from tests.support.process import Process
from tests.support.showcase import POLICY, write_files
from tests.support.waiting import eventually

BLOCKS = [block for page in PAGES for block in blocks_of(page)]
NEED_NO_CLUSTER = ("status", "get", "explain", "plan", "check-config", "replay", "reschedule", "completion")

MOST_WORDS = 25_000

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def each_block(wanted):
    return pytest.mark.parametrize("block", list(filter(wanted, BLOCKS)), ids=lambda block: block.place)


def parsed(words):
    """The names of the options and arguments that the words give. Raises if they do not parse."""
    command = root.get_command(click.Context(root), words[0])
    context = command.make_context(words[0], list(words[1:]))
    return {name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}


def runs_here(words):
    """Not if it names a cluster, a server, a file of the reader's machine or a placeholder, or never ends."""
    if words[0] not in NEED_NO_CLUSTER or any(re.match(r"[/~$]|-$|[A-Z/]{3,}$", word) for word in words):
        return False
    given = parsed(words)
    reads_the_policys_cluster = "config" in given and not given & {"files", "filename"} and words[0] != "replay"
    return not (given & {"kubeconfig", "context", "server", "prometheus", "watch"} or reads_the_policys_cluster)


@pytest.fixture(scope="module")
def demo_url(tmp_path_factory):
    demo = Process([BERTHD, "demo", "--keep-running"], tmp_path_factory.mktemp("demo") / "demo.log")
    try:
        yield eventually(lambda: demo.check_running() or re.search(r"Open (\S+)/ ", demo.log), "the demo", 120)[1]
    finally:
        demo.kill()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The files that the manual takes the reader to have."""
    write_files(tmp_path)
    template = {key: pod("web")[key] for key in ("metadata", "spec")}
    web = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {"template": template}}
    for name, text in {
        "web.yaml": json.dumps(web),
        "new.toml": POLICY + "threshold = 0.1",
        "berthd.token": "a-token-that-the-demo-does-not-need",
        "colocation.json": '{"enable": true}',
        "volcano-scheduler.conf": "actions: allocate\ntiers: [{plugins: [{name: proportion}]}]",
        "nodes.json": json.dumps(node("n1", labels={"pool": "shared"})),
        "usage.csv": "time,node,pod,cpu,memory\n" + "".join(f"{1768478400 + 300 * i},n1,a/p,1,1Gi\n" for i in range(3)),
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "config").symlink_to(REPOSITORY / "config")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@each_block(lambda block: any(commands_in(block)))
def test_commands_parse_and_those_that_need_no_cluster_run(block, folder, demo_url, monkeypatch):
    for name, value in {"BERTHD_SERVER": demo_url, "COLUMNS": "110", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    write_samples(block.page, folder)
    printed = []
    for words in commands_in(block):
        if words[0] in ("--help", "--version") or "--help" in words or runs_here(words):
            ran = berthd(*words, on_terminal=True)
            assert ran.code == 0, (words, ran.err)
            printed += ran.out.split()
        else:
            parsed(words)
    below = dict(pairwise(blocks_of(block.page))).get(block)
    if printed and below and below.language == "text" and block.is_followed_by(below):
        pieces = (re.escape(" ".join(piece.split())) for piece in below.text.split("..."))
        assert re.fullmatch(".*".join(pieces), " ".join(printed))


def plugin_commands_in(block):
    return [words[1:] for words in commands_in(block, "kubectl") if words[0] == "berthd"]


def chart_commands_in(block):
    return [words for words in commands_in(block, "helm") if words[0] in ("install", "upgrade")]


def write_samples(page, folder):
    for block in blocks_of(page):
        if block.file_name:
            (folder / block.file_name).write_text(block.text)


@each_block(plugin_commands_in)
def test_commands_of_the_kubectl_plugin_parse(block, folder):
    write_samples(block.page, folder)
    for words in plugin_commands_in(block):
        parsed(words)


@each_block(chart_commands_in)
def test_helm_commands_render_the_chart(block, folder):
    write_samples(block.page, folder)
    for _, release, chart_path, *flags in chart_commands_in(block):
        assert (release, chart_path) == ("berthd", "config/chart")
        flags = [flag for flag in flags if flag not in ("--reuse-values", "--wait")]  # These need a cluster.
        objects = rendered(None, *flags, "--set=tls.existingSecret=mine,tls.ca=PEM")  # Making keys is slow.
        for name, text in objects["ConfigMap/berthd-policy"]["data"].items():
            (folder / name).write_text(text)
        assert berthd("check-config", "berthd.toml").code == 0


def test_the_first_steps_run_up_to_the_readers_own_cluster():
    commands = [words for block in blocks_of(REPOSITORY / "docs/first-steps.md") for words in commands_in(block)]
    assert len(commands) > 10
    assert [words for words in commands if not runs_here(words) and "--kubeconfig" not in words] == [
        ["demo", "--keep-running"]
    ]


@each_page
def test_commands_in_prose_exist_and_have_those_options(page):
    for span in re.findall(r"`([^`]+)`", prose_of(page)):
        if called := re.match(r"berthd\s+([a-z][a-z-]*)(\s|$)", span):
            assert called[1] in COMMANDS, span
            options = re.findall(r"--[a-z-]+", berthd("help", called[1]).out)
            assert set(re.findall(r"--[a-z-]+", span)) <= set(options), span


def test_the_command_that_saves_a_cluster_names_every_built_in_kind():
    (block,) = (block for block in blocks_of(REPOSITORY / "docs/commands.md") if "> cluster.json" in block.text)
    assert {kind.plural for kind in KINDS if not kind.custom} - set(re.findall(r"\w+", block.text)) == set()


def test_the_reads_with_curl_are_answered(demo_url):
    paths = {path for block in BLOCKS for path in re.findall(r"curl (?:-s )?http://127.0.0.1:8713(/\S*)", block.text)}
    assert paths
    for path in paths:
        with urlopen(demo_url + path) as reply:
            assert reply.status == 200


@each_block(lambda block: block.language == "toml")
def test_policies_load(block, folder):
    parse_policy(block.text, str(folder / "berthd.toml"))


@each_block(lambda block: block.language == "yaml")
def test_yaml_loads(block):
    if any("partitions" in document for document in load_yaml(block.text, block.place)):
        parse_queue_file(block.text, block.place)


@each_block(lambda block: block.language == "yaml" and "apiVersion:" in block.text)
def test_sample_objects_are_read_without_a_warning(block, folder):
    (folder / "sample.yaml").write_text(block.text)
    ran = berthd("plan", "nodes.json", "--add", "sample.yaml")
    assert (ran.code, ran.err) == (0, "")


def test_the_api_page_has_every_route_of_the_description_and_no_other(demo_url):
    with urlopen(demo_url + "/v1/openapi.json") as reply:
        served = {re.sub(r"\{(\w+)\}", "NAME", path) for path in json.load(reply)["paths"] if "/v1/" in path}
    shown = re.findall(r"(?:/ws)?/v1/[\w/.]+", prose_of(REPOSITORY / "docs/api.md"))
    assert {path.replace("NAMESPACE", "NAME") for path in shown} == served


@each_page
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.-])(?:config|scripts|systemd|tests)/[\w/.-]*\w", page.read_text())
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_the_readme_links_to_every_page():
    readme, *pages = PAGES
    assert set(pages) - {path for path, _ in links_of(readme)} == set()


def test_the_manual_stays_short():
    words = {page.name: len(page.read_text().split()) for page in PAGES if page.parent.name == "docs"}
    assert sum(words.values()) <= MOST_WORDS, words


@each_page
def test_links_lead_somewhere(page):
    broken = [
        (path.name, anchor)
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert broken == []


def test_the_policy_reference_is_what_the_code_generates():
    assert PAGE.read_text() == reference(), "run: python -m scripts.policy_reference"


def test_the_chart_shows_the_figures_of_its_page():
    assert CHART.read_text() == chart(), "run: python -m scripts.performance_chart"
