import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.support.objects import REPOSITORY


def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    program = "import berthd, runpy; print(berthd.__file__); runpy.run_module('berthd', run_name='__main__')"
    ran = subprocess.run([sys.executable, "-c", program, "demo"], cwd=site, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ran.stdout.startswith(str(site))
    for outcome in (
        "telco/upf-1 runs on telco-1, CPUs 18-25",
        "telco/upf-2 waits",
        "offers 13200m of batch CPU",
        "data/etl-1 runs on shared-1",
        "Preempted by uid-index-0 from application index in root.search",
        "research keeps 2 pods",
        "ml/llm-0 waits: gang ml/llm cannot be placed whole",
        "Room for 2 pods is reserved on train-1, train-2; expected to start by",
        "is set aside for a pod that has waited longer",
        "ml/new-short runs on train-",
        "ml/llm-1 runs on train-",
        "serve/model-1 runs on gpu-1, gpu-0",
        "serve/model-3 waits",
        "Now empty: web-3, web-4.",
    ):
        assert outcome in " ".join(ran.stdout.split())
