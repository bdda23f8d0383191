"""`berthd serve`."""

import argparse
import os
import resource
import signal
from contextlib import suppress

from berthd.cli.logs import FORMATS, LEVELS, start_logging

_OPEN_FILES = 1 << 18


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="the policy file; SIGHUP reads it again")
    parser.add_argument("--dry-run", action="store_true", help="decide and explain everything, and write nothing")
    parser.add_argument("--log-format", choices=FORMATS, default="text", help="default: text")
    parser.add_argument("--log-level", choices=LEVELS, default="info", help="default: info")


def run(args: argparse.Namespace) -> int:
    # Until the service takes the signals over, nothing has been done and the policy has not been read.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # numpy's BLAS reserves a thread and its buffers for each CPU as it loads, and berthd multiplies no matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _allow_more_files()
    start_logging(args.log_format, args.log_level)
    from berthd.service.process import serve

    return serve(args.config, args.dry_run)


def _allow_more_files() -> None:
    """Each agent keeps a connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
