"""`berthd check-config`."""

import argparse

from berthd.cli.render.terminal import Tone, Toned, say, warn
from berthd.model.policy.load import load_policy


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the policy; - is stdin")
    parser.add_argument("--strict", action="store_true", help="exit 1 if there are warnings")


def run(args: argparse.Namespace) -> int:
    policy = load_policy(args.file)
    for warning in policy.warnings:
        warn(warning)
    say(Toned(f"{args.file} is valid", Tone.GOOD))
    return int(args.strict and bool(policy.warnings))
