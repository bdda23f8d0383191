"""Writes the plain manifests from the Helm chart, and the chart's schema: `python -m scripts.render_chart`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import yaml

from scripts.chart_schema import schema_text

REPOSITORY = Path(__file__).parent.parent
CONFIG = REPOSITORY / "config"
CHART = CONFIG / "chart"
SCHEMA = CHART / "values.schema.json"
_DOCTORS_RIGHTS = REPOSITORY / "daemon/berthd/cli/doctor/rights.json"

# With plain manifests, kustomize supplies the image, the policy and the dry run, and the user the certificate.
_PLAIN_VALUES = {
    "dryRun": False,
    "image": {"repository": "berthd"},
    "existingPolicy": "berthd-policy",
    "tls": {"existingSecret": "berthd-tls", "ca": "the user's"},
    "webhook": {"url": "https://127.0.0.1:8714/v1/admission"},
}
_INTRODUCTIONS = {
    "rbac.yaml": (
        "The least that berthd needs. For `serve --dry-run`, `plan` and `explain`, berthd-read alone is enough.",
        "A berthd for one node pool has a Lease of its own: add that name to the Role berthd-lease.",
    ),
    "deploy/daemon.yaml": (
        "Needs the Secret berthd-tls, for the names berthd.kube-system.svc and berthd-replicas.kube-system.svc.",
    ),
    "deploy/agent.yaml": ("Needs the ConfigMap berthd-ca.",),
    "webhook.yaml": (
        "berthd's admission webhook; see docs/workloads.md. Before applying it, set `url` to a TLS listener of",
        "the berthd beside each API server, and `caBundle` to the PEM certificate of that listener's authority, in",
        "base64. Then opt in:",
        "  kubectl label namespace NAME berthd.io/admission=enabled",
    ),
}


def find_helm() -> str | None:
    places = [os.environ.get("BERTHD_KUBE_BIN"), str(REPOSITORY / ".tools/helm/bin"), os.environ.get("PATH")]
    return shutil.which("helm", path=os.pathsep.join(filter(None, places)))


def plain_manifests(helm: str) -> dict[Path, str]:
    """Return the text of each file that is made from the chart."""
    command = [helm, "template", "berthd", str(CHART), "--namespace=kube-system", "--kube-version=1.34.0", "--values=-"]
    output = subprocess.run(command, input=json.dumps(_PLAIN_VALUES), stdout=subprocess.PIPE, text=True, check=True)
    _, *pieces = re.split(r"(?m)^---\n# Source: berthd/templates/(.*)\n", output.stdout)
    documents = list(zip(pieces[::2], pieces[1::2], strict=True))
    texts = {}
    for name, introduction in _INTRODUCTIONS.items():
        template = Path(name).name
        body = "---\n".join(f"{text.strip()}\n" for source, text in documents if source == template)
        comments = "".join(f"# {line}\n" for line in introduction)
        texts[CONFIG / name] = (
            _origin(f"templates/{template}") + comments + re.sub("caBundle: .*", 'caBundle: ""', body)
        )
    for source in (CHART / "files/alerts.yaml", *(CHART / "files/crds").glob("*.yaml")):
        name = str(source.relative_to(CHART / "files"))
        texts[CONFIG / name] = _origin(f"files/{name}") + source.read_text()
    texts[_DOCTORS_RIGHTS] = _rules_by_role([yaml.safe_load(text) for _, text in documents])
    return texts


def _rules_by_role(objects: list[dict]) -> str:
    """Return the ClusterRoles' rules as JSON, a rule to a line."""
    roles = {found["metadata"]["name"]: found["rules"] for found in objects if found["kind"] == "ClusterRole"}
    lines = {name: ",\n    ".join(map(json.dumps, rules)) for name, rules in sorted(roles.items())}
    return "{\n" + ",\n".join(f'  "{name}": [\n    {rules}\n  ]' for name, rules in lines.items()) + "\n}\n"


def _origin(source: str) -> str:
    return f"# Made from config/chart/{source} by `python -m scripts.render_chart`.\n"


def main() -> None:
    SCHEMA.write_text(schema_text())
    if not (helm := find_helm()):
        raise SystemExit("This needs helm on PATH; scripts/get-control-plane installs it.")
    for path, text in plain_manifests(helm).items():
        path.write_text(text)


if __name__ == "__main__":
    main()
