"""The README and the pages under docs/, as code blocks, commands and links."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.support.objects import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")
_RUNS_WHAT_FOLLOWS = ("sudo", "exec", "time", "--")


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """A block whose first line is a comment with a file's name is that file, for its page's commands."""
        named = _FILE_NAME.match(self.text)
        return named and named[1]

    def is_followed_by(self, other):
        return other.line == self.line + self.text.count("\n") + 2


def blocks_of(page):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for found in _FENCE.finditer(text)
    ]


def prose_of(page):
    return _FENCE.sub("", page.read_text())


def commands_in(block, program="berthd"):
    """The arguments of each call of the program, without redirections."""
    for line in block.text.replace("\\\n", " ").splitlines() if block.language in ("sh", "bash") else ():
        if f"{program} " not in line:
            continue
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        commands = [[]]
        for word in words:
            if set(word) <= set(words.punctuation_chars):
                commands.append([word] if "<" in word or ">" in word else [])
            elif word in _RUNS_WHAT_FOLLOWS or (not commands[-1] and re.match(r"[A-Z_]+=", word)):
                commands.append([])
            else:
                commands[-1].append(word)
        yield from (command[1:] for command in commands if command and Path(command[0]).name == program)


def links_of(page):
    """The relative ones, as the file and the anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = target.partition("#")
            yield page.parent / path if path else page, anchor


def anchors_of(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
