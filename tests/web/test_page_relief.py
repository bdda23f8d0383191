"""Relief on the status page's timeline."""

from tests.support.browser import text_of
from tests.support.objects import node, pod
from tests.support.showcase import serving
from tests.support.usage import batch_pod, node_metric


def test_the_timeline_shows_what_relief_evicted(page, tmp_path):
    with serving(tmp_path, "[relief]\nenable = true") as daemon:
        daemon.post("/v1/objects", [node("n"), pod("web", on="n"), batch_pod("job", on="n")])
        daemon.post("/v1/metrics", node_metric("n", {"web": (1, "20Gi"), "job": (1, "8Gi")}))
        page.goto(f"{daemon.url}/#/timeline?kind=relief")
        text_of(page).to_contain_text("Relief evicted default/job from n")
        text_of(page).to_contain_text("memory use is 29Gi of 32Gi")
