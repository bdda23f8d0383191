"""A real Prometheus on loopback, filled with made-up history, behind TLS and a password."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
import urllib3

from tests.support.certificates import Authority

USER, PASSWORD = "reader", "sésame"
_BCRYPT_OF_PASSWORD = "$2b$04$DFtFISx2UWgoK0cuGNK9HulhSGD6W7vnD51rGIX2mb2ErAeaLpHkO"


def program(name):
    if path := shutil.which(name):
        return path
    missing = pytest.fail if os.environ.get("BERTHD_REQUIRE_PROMETHEUS") == "1" else pytest.skip
    return missing(f"this test needs {name} on PATH: apt-get install prometheus")


def _open_metrics(all_series):
    lines = []
    for name, labels, points in sorted(all_series, key=lambda series: series[0]):
        listed = ",".join(f'{label}="{value}"' for label, value in labels.items())
        lines += [f"{name}{{{listed}}} {value} {at}" for at, value in points]
    return "\n".join([*lines, "# EOF\n"])


@contextmanager
def prometheus(folder, all_series, *flags, config="{}"):
    """Yield its URL and its CA's path. Each series is a name, labels, and pairs of time and value."""
    server, promtool = program("prometheus"), program("promtool")
    (folder / "history.txt").write_text(_open_metrics(all_series))
    backfill = "tsdb create-blocks-from openmetrics --max-block-duration=200h history.txt data"
    if all_series:
        subprocess.run([promtool, *backfill.split()], cwd=folder, check=True, capture_output=True)
    authority = Authority(folder)
    certificate, key = authority.issue("prometheus")
    (folder / "prometheus.yml").write_text(config)
    (folder / "web.yml").write_text(
        f"tls_server_config: {{cert_file: {certificate}, key_file: {key}}}\n"
        f"basic_auth_users: {{{USER}: '{_BCRYPT_OF_PASSWORD}'}}\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    command = [server, "--config.file=prometheus.yml", "--web.config.file=web.yml", f"--web.listen-address={address}"]
    command += ["--storage.tsdb.path=data", "--storage.tsdb.retention.time=100y", *flags]
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stderr=log) as process:
        try:
            while not _is_ready(f"https://{address}", authority.path):
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield f"https://{address}", authority.path
        finally:
            process.kill()


def get(url, ca_path, **fields):
    headers = urllib3.make_headers(basic_auth=f"{USER}:{PASSWORD}", basic_auth_encoding="utf-8")
    with urllib3.PoolManager(ca_certs=str(ca_path), retries=False, timeout=60) as http:
        return http.request("GET", url, fields=fields, headers=headers)


def _is_ready(url, ca_path):
    try:
        return get(f"{url}/-/ready", ca_path).status == 200
    except urllib3.exceptions.HTTPError:
        return False
