import json

import pytest
import yaml

from berthd.model.batch.colocation import ColocationStrategy
from berthd.model.formats.errors import BadInput
from berthd.model.policy.load import parse_policy

CONFIG = json.dumps({"enable": True, "cpuReclaimThresholdPercent": 70, "batchCPUThresholdPercent": None}, indent=2)
CONFIG_MAP = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "slo-controller-config"},
    "data": {"colocation-config": CONFIG, "resource-threshold-config": "{}"},
}


@pytest.fixture
def load(tmp_path):
    def load(content):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "colocation").write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse_policy('[batch]\ncolocation_config = "colocation"', str(tmp_path / "berthd.toml"))

    return load


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CONFIG, id="bare"),
        pytest.param(CONFIG.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(CONFIG.replace("cpuR", "CPUr"), id="keys in any case, as in Go"),
        pytest.param(CONFIG_MAP, id="ConfigMap"),
        pytest.param(CONFIG_MAP["data"], id="its data"),
        pytest.param({"kind": "List", "items": [{"kind": "ConfigMap"}, CONFIG_MAP]}, id="List"),
        pytest.param(yaml.safe_dump_all([{"kind": "Namespace"}, CONFIG_MAP]), id="YAML documents"),
    ],
)
def test_the_configuration_is_found_however_it_was_saved(load, content):
    policy = load(content)
    assert (policy.colocation.top, policy.warnings) == (ColocationStrategy(True, 70), ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"enable": true', "line 1, column 16"),
        ("{not json}", "line 1, column 2"),
        ("[]", "expected a JSON object"),
        ({"enable": "true"}, "enable must be true or false, not 'true'"),
        ({"cpuReclaimThresholdPercent": 60.5}, "must be a whole number"),
        ({"cpuReclaimThresholdPercent": True}, "must be a whole number"),
        ({"degradeTimeMinutes": 0}, "degradeTimeMinutes must be at least 1"),
        ({"resourceDiffThreshold": 0}, "must be above 0"),
        ({"midCPUThresholdPercent": 101}, "must be at most 100"),
        ({"nodeConfigs": {}}, "nodeConfigs must be a list"),
        ({"nodeConfigs": [{}, {"enable": 1}]}, r"nodeConfigs\[1\]: enable must be"),
        ({"nodeConfigs": [{"nodeSelector": "pool=a"}]}, r"nodeConfigs\[0\]: nodeSelector"),
        ({"kind": "ConfigMap", "metadata": {"name": "other"}}, "a ConfigMap with the key colocation-config"),
        ({"data": {"colocation-config": "{"}}, "colocation-config: "),
    ],
)
def test_what_koordinator_refuses_is_refused(load, content, message):
    with pytest.raises(BadInput, match=f"colocation: .*{message}"):
        load(content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ({"cpuReclaimThreshold": 70}, "did you mean cpuReclaimThresholdPercent"),
        ({"cpuCalculatePolicy": "request"}, "acts as usage"),
        ({"nodeConfigs": [{"name": "a"}]}, "matches no node"),
        ({"nodeConfigs": [{"nodeSelector": {"pool": "a"}}]}, "labels go under matchLabels"),
        ({"nodeConfigs": [{"nodeSelector": {}, "degradeTimeMinutes": 0}]}, "get the top level's strategy"),
        ({"nodeConfigs": [{"nodeSelector": {}, "enable": True}]}, "no node is enabled"),
        ({**CONFIG_MAP, "data": {}}, "missing or empty"),
        ("", "missing or empty"),
    ],
)
def test_what_koordinator_ignores_gets_a_warning(load, content, warning):
    assert [warning in each for each in load(content).warnings] == [True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[batch]\nenable = true\ncolocation_config = "a"', "remove it, or remove enable"),
        ('[batch]\ncpu_calculate_policy = "request"', "valid: maxUsageRequest, usage|valid: usage, maxUsageRequest"),
        ("[batch]\nenabled = true", "did you mean enable"),
        ("[batch]\nresource_diff_threshold = nan", "resource_diff_threshold"),
        ("[[batch.pools]]\nenable = true", "cannot enable batch by itself"),
        ("[relief]\nmemory_threshold_percent = 70", r"memory_target_percent \(75\) must be below"),
    ],
)
def test_own_keys_are_strict(text, message):
    with pytest.raises(BadInput, match=message):
        parse_policy(text)
