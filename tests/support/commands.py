"""Commands run in the test's process, which spares each the start of an interpreter."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from berthd.cli.main import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def rows(self):
        """The output's lines, split into words."""
        assert self.code == 0, self.err
        return [line.split() for line in self.out.splitlines()]

    @property
    def refusal(self):
        """The one message of a command that refused its input."""
        assert (self.code, self.out, self.err.count("\n")) == (2, "", 1), self
        return self.err.removeprefix("berthd: ").strip()


class _Terminal(io.StringIO):
    def isatty(self):
        return True


def berthd(*arguments, on_terminal=False):
    out, err = _Terminal() if on_terminal else io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main([str(each) for each in arguments])
    return Ran(code, out.getvalue(), err.getvalue())
