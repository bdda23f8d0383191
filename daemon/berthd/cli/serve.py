"""`berthd serve` prepares the process and runs the daemon in it."""

import gc
import os
import resource
import signal
from contextlib import suppress

import click

from berthd.cli.commands import FILE
from berthd.cli.logs import FORMATS, LEVELS, start_logging

_OPEN_FILES = 1 << 18


@click.command()
@click.option("--config", type=FILE, help="The policy file. SIGHUP reads it again.")
@click.option("--dry-run", is_flag=True, help="Decide and explain everything, and write nothing.")
@click.option("--log-format", type=click.Choice(FORMATS), default="text")
@click.option("--log-level", type=click.Choice(LEVELS), default="info")
def serve(config: str | None, dry_run: bool, log_format: str, log_level: str) -> int:
    """Run the daemon.

    \b
    Examples:
      # On the cluster that the policy names
      berthd serve --config berthd.toml
      # Decide everything and write nothing
      berthd serve --config berthd.toml --dry-run
    """
    # Until the service takes the signals over, nothing has been done and the policy has not been read.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # numpy's BLAS reserves a thread and its buffers for each CPU as it loads, and berthd multiplies no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _allow_more_files()
    start_logging(log_format, log_level)
    gc.disable()  # Modules make many objects and no garbage. `collect_garbage` takes over.
    from berthd.service import process

    return process.serve(config, dry_run)


def _allow_more_files() -> None:
    """Raise the limit on open files. Each agent keeps a connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
