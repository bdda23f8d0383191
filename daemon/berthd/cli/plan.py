"""`berthd plan`."""

import argparse
import time

import msgspec

from berthd.decide.outlook import finish, offline_session, outlook
from berthd.model.manifests import read_manifests
from berthd.model.policy.load import load_policy
from berthd.model.times import parse_time
from berthd.state.offline import facts_of


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--config", metavar="FILE")
    parser.add_argument("--now", metavar="RFC3339")
    parser.add_argument("-o", "--output", choices=["json"])


def run(args: argparse.Namespace) -> int:
    now = parse_time(args.now) if args.now else time.time()
    facts = facts_of((manifest for path in args.files for manifest in read_manifests(path)), now)
    print(msgspec.json.encode(finish(outlook(offline_session(facts, load_policy(args.config), now)))).decode())
    return 0
