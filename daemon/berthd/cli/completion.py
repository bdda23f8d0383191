"""`berthd completion` prints click's script, which calls berthd back for each word."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

COMPLETION_VARIABLE = "_BERTHD_COMPLETE"
_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(_SHELLS))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that completes commands, options, nodes and pending pods.

    \b
    Examples:
      berthd completion bash > ~/.local/share/bash-completion/completions/berthd
    """
    print(_SHELLS[shell](context.find_root().command, {}, "berthd", COMPLETION_VARIABLE).source())
