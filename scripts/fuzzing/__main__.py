"""Fuzzes each target with atheris, one after the other. Exits 1 if one raised anything but `BadInput`, or hung.

The input that did so is saved under build/fuzz/TARGET/, beside the corpus, which later runs build on.
"""

import argparse
import random
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["berthd"]):
    from berthd.model.formats.errors import BadInput
    from scripts.fuzzing.targets import TARGETS

_TOKEN = re.compile(rb'[\w.+-]+|"[^"\n]*"|\[[^][]*]|{[^{}]*}')
_AWKWARD = [
    *b'0 -1 1 2 010 0x1 1e999 1e-999 .nan .inf 1.5 1,5 null ~ true no [] {} "" [[1]] {"a":1} *a !!set'.split(),
    *(b"", b"9" * 19, b"9" * 400, b"9" * 5000, b'"\\ud800"', b"\0", b"\xff", "٣²".encode(), b"&a [*a]", b"[" * 2000),
    *(b"0001-01-01T00:00:00+23:00", b"9999-12-31T23:59:59-23:00", b"!!binary AA==", b"(?P<"),
]


def _mutate(data: bytes, max_bytes: int, seed: int) -> bytes:
    """Half of the time, replace a whole token. JSON and YAML are parsed in C, where atheris sees no branches."""
    chance, tokens = random.Random(seed), list(_TOKEN.finditer(data))
    if not tokens or chance.random() < 0.5:
        return bytes(atheris.Mutate(data, max_bytes))
    old, new = chance.choice(tokens), chance.choice([chance.choice(_AWKWARD), chance.choice(tokens)[0]])
    return (data[: old.start()] + new + data[old.end() :])[:max_bytes]


def _fuzz(name: str, seconds: int, folder: Path) -> None:
    read, seeds = TARGETS[name]
    (corpus := folder / name / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def run(data: bytes) -> None:
        with suppress(BadInput):
            read(data)

    options = [f"-max_total_time={seconds}", "-timeout=60", "-max_len=16384", f"-artifact_prefix={folder / name}/"]
    atheris.Setup(["fuzz", str(corpus), *options], run, custom_mutator=_mutate)
    atheris.Fuzz()  # never returns


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=int, default=180, help="for each target")
    parser.add_argument("--folder", type=Path, default=Path("build/fuzz"))
    given = parser.parse_args()
    if unknown := set(given.targets) - TARGETS.keys():
        parser.error(f"no such target: {', '.join(unknown)}")
    if len(given.targets) == 1:
        _fuzz(given.targets[0], given.seconds, given.folder)
    failed = []
    for name in given.targets or TARGETS:
        command = [
            sys.executable,
            "-m",
            "scripts.fuzzing",
            name,
            f"--seconds={given.seconds}",
            f"--folder={given.folder}",
        ]
        ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        lines = [line for line in ran.stdout.splitlines() if not line.startswith(("#", "INFO:"))]
        print(f"{name}:", "\n".join(lines[-40:] if ran.returncode else lines[-1:]), flush=True)
        if ran.returncode:
            failed.append(name)
    return 1 if failed else 0


sys.exit(main())
