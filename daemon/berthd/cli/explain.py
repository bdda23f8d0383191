"""`berthd explain`."""

import argparse

from berthd.cli.render.node import show_node
from berthd.cli.render.pod import show_pod
from berthd.cli.render.terminal import print_document
from berthd.cli.source import add_output_option, add_source_options, open_source
from berthd.model.formats.errors import BadInput, quoted

KINDS = {"pod": "pod", "pods": "pod", "po": "pod", "node": "node", "nodes": "node", "no": "node"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", metavar="pod|node")
    parser.add_argument("name", nargs="?", metavar="NAME", help="a node's name, or a pod's NAMESPACE/NAME or NAME")
    parser.add_argument("-n", "--namespace", help="the namespace of a pod that is given by NAME (default: default)")
    add_output_option(parser)
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    kind, name = _subject(args)
    source = open_source(args)
    answer, show = (source.pod(name), show_pod) if kind == "pod" else (source.node(name), show_node)
    if args.output in ("json", "yaml"):
        print_document(answer, args.output)
    else:
        show(answer, source.now, args.output == "wide")
    return 0


def _subject(args: argparse.Namespace) -> tuple[str, str]:
    """Also in kubectl's form `pod/NAME`."""
    word, name = (args.kind, args.name) if args.name is not None else args.kind.partition("/")[::2]
    kind = KINDS.get(word.lower())
    if kind is None:
        raise BadInput(f"cannot explain {quoted(args.kind)}; say `explain pod NAMESPACE/NAME` or `explain node NAME`")
    namespace, slash, last = name.rpartition("/")
    if not last or "/" in namespace or (slash and (kind == "node" or not namespace)):
        wanted = "NAMESPACE/NAME" if kind == "pod" else "NAME"
        raise BadInput(f"explain {kind} needs a {wanted}" + (f", not {quoted(name)}" if name else ""))
    if namespace and args.namespace not in (None, namespace):
        raise BadInput(f"{quoted(name)} is not in the namespace {quoted(args.namespace)} that -n gives")
    return kind, name if kind == "node" or namespace else f"{args.namespace or 'default'}/{name}"
