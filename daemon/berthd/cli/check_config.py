"""`berthd check-config` validates a policy."""

import click

from berthd.cli.commands import FILE
from berthd.cli.render.terminal import Tone, Toned, say, warn
from berthd.model.policy.load import load_policy


@click.command("check-config")
@click.argument("file", type=FILE)
@click.option("--strict", is_flag=True, help="Exit 1 if there are warnings.")
def check_config(file: str, strict: bool) -> int:
    """Validate a policy file and the files that it names. - is stdin.

    \b
    Examples:
      # Before a reload
      berthd check-config berthd.toml
    """
    policy = load_policy(file)
    for warning in policy.warnings:
        warn(warning)
    if policy.contradictions:
        say(Toned(f"{file} is refused: its batch and relief thresholds contradict each other", Tone.BAD))
        return 1
    if strict and policy.warnings:
        say(Toned(f"{file} is refused: it has warnings, and --strict allows none", Tone.BAD))
        return 1
    say(Toned(f"{file} is valid", Tone.GOOD))
    return 0
