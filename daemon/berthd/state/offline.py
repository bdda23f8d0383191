"""Turns objects that came from files into facts, through the cache that the daemon uses."""

from collections.abc import Iterable

from berthd.model.batch.usage import NODE_METRICS, check_usage
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import Manifest
from berthd.state.cache import Cache, Facts


def facts_of(manifests: Iterable[Manifest], now: float) -> Facts:
    """Return the facts in these objects. Of two with one name the later counts, or for NodeMetrics the newer."""
    cache = Cache()
    for manifest in manifests:
        value = manifest.read()
        if manifest.kind is NODE_METRICS:
            try:
                check_usage(value, now)
            except BadInput as error:
                raise BadInput(f"{manifest.place}: {error}") from None
            cache.push(NODE_METRICS, value)
        elif manifest.kind:
            cache.put(manifest.kind, manifest.key, value)
    return cache.publish(now)
