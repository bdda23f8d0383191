"""Programs that tests start on loopback."""

import os
import random
import shutil
import signal
import socket
import subprocess
from pathlib import Path

_DIES_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []
_given_ports = set()


def free_port():
    """Below the range that outgoing connections draw from, so that it is still free after a restart."""
    while True:
        port = random.SystemRandom().randrange(15000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _given_ports:
            _given_ports.add(port)
            return port


class Process:
    """A child whose output goes to a file. Start it from the main thread: it dies with the thread that started it."""

    def __init__(self, command, log_path, environment=None):
        self.command, self.log_path, self.environment = [str(part) for part in command], Path(log_path), environment
        self.launch()

    def launch(self):
        with self.log_path.open("ab") as log:
            self.child = subprocess.Popen(
                _DIES_WITH_PARENT + self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.log_path.parent,
                env={**os.environ, **(self.environment or {})},
            )

    @property
    def pid(self):
        return self.child.pid

    @property
    def running(self):
        return self.child.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def check_running(self):
        if not self.running:
            raise RuntimeError(f"{self.log_path.stem} exited with {self.child.returncode}:\n{self.log[-4000:]}")

    def signal(self, number):
        self.child.send_signal(number)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.signal(signal.SIGCONT)

    def stop(self, timeout=60):
        """SIGTERM; returns the exit code."""
        self.child.terminate()
        return self.child.wait(timeout)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def cpu_seconds(self):
        """Of all its threads. Linux only, like the figures below."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def memory_bytes(self, peak=False):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        return int(status["VmHWM" if peak else "VmRSS"].split()[0]) * 1024
