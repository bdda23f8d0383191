"""Types the manual's commands on the node, as they are written. `scripts/lab up` runs this to set berthd up."""

from tests.node.machine import BASE_POLICY, POLICY, LabNode
from tests.support.manual import blocks_of
from tests.support.objects import REPOSITORY

# An emulated node can stall for longer than the default Lease lasts.
PATIENT_ELECTION = '\n[election]\nlease_duration = "60s"\nrenew_deadline = "50s"\nretry_period = "5s"\n'
OFFLINE_INSTALL = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/root/wheels scripts/install --from dist/berthd-*.whl"


def commands(page, containing):
    """The one shell block of a page that has these words."""
    blocks = blocks_of(REPOSITORY / "docs" / page)
    (text,) = (block.text for block in blocks if block.language == "sh" and containing in block.text)
    return text


def set_up(node):
    node.run(commands("install.md", "kubectl apply -f config/crds"))
    # scripts/install has run already, while the disk was made. The test of the upgrade runs it on the node.
    node.run(commands("install.md", "kubeadm kubeconfig user").replace("scripts/install\n", ""))
    assert node.unit("berthd", "StatusText").startswith("dry run")
    node.run(f": > /etc/berthd/berthd.env; cat >> {POLICY}", PATIENT_ELECTION)
    node.run(commands("agent.md", "openssl req"))
    node.run(f"cp {POLICY} {BASE_POLICY}")
    node.run(commands("agent.md", "systemctl enable --now berthd-agent"))
    node.wait_leading()
    node.wait_reported()


if __name__ == "__main__":
    set_up(LabNode())
