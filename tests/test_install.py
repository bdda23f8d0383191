"""scripts/install and the units, in a temporary prefix. No service manager runs them here."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import hatchling
import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support.calls import call
from tests.support.objects import REPOSITORY
from tests.support.process import Process, free_port
from tests.support.waiting import eventually

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
OFFLINE = {  # the dependencies are borrowed from this environment
    "PYTHON": sys.executable,
    "PYTHONPATH": str(Path(hatchling.__file__).parents[1]),
    **dict.fromkeys(("PIP_NO_INDEX", "PIP_NO_DEPS", "PIP_IGNORE_INSTALLED"), "1"),
}


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | OFFLINE)


def install(folder, *flags):
    places = (f"--prefix={folder}/berthd", "--config-dir", folder / "etc", "--unit-dir", f"{folder}/units/")
    return run(REPOSITORY / "scripts/install", *places, *flags)


def test_install_upgrade_and_uninstall(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    program, policy = tmp_path / "berthd/bin/berthd", tmp_path / "etc/berthd.toml"
    assert (ran := install(tmp_path, "--from", wheel)).returncode == 0, ran.stderr
    first = program.resolve()
    assert '\nkubeconfig = "/run/credentials/berthd.service/kubeconfig"' in policy.read_text()
    assert (tmp_path / "etc/credentials").stat().st_mode & 0o777 == 0o700
    token = (tmp_path / "etc/credentials/admin.token").read_text()
    assert token not in ran.stdout and "admin.token" in policy.read_text() and "add these lines" not in ran.stdout
    secrets = [*(tmp_path / "etc").rglob("*.key"), tmp_path / "etc/credentials/admin.token"]
    assert [path.stat().st_mode & 0o777 for path in secrets] == [0o600] * 3
    loaded = re.findall(r"(?m)^LoadCredential=(.*):", (tmp_path / "units/berthd.service").read_text())
    assert set(re.findall(r'(?m)^[^#]*"/run/credentials/berthd.service/(.*)"', policy.read_text())) <= set(loaded)
    assert f"ExecStart={program} serve --config {policy} " in (tmp_path / "units/berthd.service").read_text()

    policy.write_text("[scheduler]\nstrategi = 'pack'")
    ran = install(tmp_path, "--from", wheel)
    assert ran.returncode == 1 and "scheduler.strategi" in ran.stderr and "nothing was changed" in ran.stderr
    assert program.resolve() == first and list(first.parents[2].iterdir()) == [first.parents[1]]

    policy.write_text(own := f'[server]\nlisten = "127.0.0.1:{(port := free_port())}"')
    (agent_unit := tmp_path / "units/berthd-agent.service").write_text("# of the older release\n")
    daemon = Process([program, "serve", "--config", policy], tmp_path / "log", OFFLINE)
    try:
        ran = install(tmp_path, "--from", wheel)
        assert ran.returncode == 0, ran.stderr
        assert program.resolve() != first and f"ln -sf {first} {program}" in ran.stdout and first.exists()
        assert "add these lines" in ran.stdout and (tmp_path / "etc/credentials/admin.token").read_text() == token
        assert "Type=notify" in agent_unit.read_text()
        going_back = re.search("To go back: (.*) && systemctl daemon-reload", ran.stdout)[1]
        assert run("sh", "-c", going_back).returncode == 0
        assert (program.resolve(), agent_unit.read_text()) == (first, "# of the older release\n")
        eventually(lambda: daemon.check_running() or call(port, "GET", "/readyz")[0] == 200)
        ran = install(tmp_path, "--uninstall")
        assert ran.returncode == 1 and "berthd is running" in ran.stderr and program.exists()
    finally:
        daemon.kill()

    assert [install(tmp_path, "--uninstall").returncode for _ in range(2)] == [0, 0]
    assert not (tmp_path / "berthd").exists() and not list((tmp_path / "units").iterdir())
    assert policy.read_text() == own


@pytest.mark.parametrize("flags", [["--prefix", "relative"], ["--unit-dir"], ["--from", "none.whl"], ["--force"]])
def test_a_bad_option_changes_nothing(tmp_path, flags):
    ran = install(tmp_path, *flags)
    assert (ran.returncode, ran.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])


@needs_systemd
@pytest.mark.parametrize("name", ["berthd.service", "berthd-agent.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    """It insists that the program exists, so the unit is given this environment's."""
    unit = (REPOSITORY / "systemd" / name).read_text().replace("/opt/berthd", sys.prefix)
    (tmp_path / name).write_text(unit)
    ran = run("systemd-analyze", "verify", "--man=no", tmp_path / name)
    from_254_on = re.compile("RestartSteps|RestartMaxDelaySec")
    complaints = [line for line in ran.stderr.splitlines() if name in line and not from_254_on.search(line)]
    assert (ran.returncode, complaints) == (0, [])


@needs_systemd
def test_the_daemon_s_exposure_is_at_most_2():
    ran = run("systemd-analyze", "security", "--offline=true", REPOSITORY / "systemd/berthd.service")
    assert float(re.search(r"Overall exposure level for berthd.service: ([0-9.]+)", ran.stdout)[1]) <= 2.0
