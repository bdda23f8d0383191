import json
from collections import Counter

import pytest
import yaml

from berthd.cli.main import main
from tests.support.objects import DATA

CASES = [json.loads(line) for line in (DATA / "preemption" / "cases.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_plan_agrees_with_yunikorn(case, tmp_path, capfd):
    (tmp_path / "queues.yaml").write_text(yaml.safe_dump(case["queues"]))
    (tmp_path / "policy.toml").write_text('[queues]\nfile = "queues.yaml"')
    (tmp_path / "objects.json").write_text(json.dumps({"kind": "List", "items": case["objects"]}))
    options = ["--config", str(tmp_path / "policy.toml"), "--now", case["now"], "-o", "json"]
    assert not main(["plan", str(tmp_path / "objects.json"), *options])
    plan, expected = json.loads(capfd.readouterr().out), case["expected"]
    assert plan["placements"] == []
    if not expected["preempts"]:
        assert (plan["preemptions"], [each["pod"] for each in plan["pending"]]) == ([], [case["pending"]])
        return
    [found] = plan["preemptions"]
    assert (found["pod"], plan["pending"]) == (case["pending"], [])
    assert found["node"] == expected.get("node", found["node"])
    assert found["victims"] == expected.get("victims", found["victims"])
    pods = {f"{m.get('namespace')}/{m['name']}": m for m in (each["metadata"] for each in case["objects"])}
    assert Counter(pods[key]["labels"]["queue"] for key in found["victims"]) == expected["victimCountByQueue"]
