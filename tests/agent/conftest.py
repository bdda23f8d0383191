import pytest

from tests.support.node_tree import NodeTree

LAYOUTS = [(2, "systemd"), (2, "cgroupfs"), (1, "systemd"), (1, "cgroupfs")]


@pytest.fixture
def tree(tmp_path):
    return NodeTree(tmp_path)


@pytest.fixture(params=LAYOUTS, ids=[f"v{version}-{driver}" for version, driver in LAYOUTS])
def any_tree(request, tmp_path):
    version, driver = request.param
    return NodeTree(tmp_path, version=version, driver=driver)
