"""Fetches a cluster's recorded use from Prometheus, or from any server with its query API, for `berthd replay`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

import urllib3
from msgspec import Struct

from berthd.model.batch.range_query import RangeRecording, RangeSeries, read_answer
from berthd.model.batch.recording import Recording
from berthd.model.batch.usage import Nanos
from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.formats.times import format_time

MAX_VALUES = 20_000_000

_STEPS_PER_PIECE = 72
_MAX_REPLY_BYTES = 256 << 20
_TIMEOUT = urllib3.Timeout(connect=10, read=180)
_RETRIES = urllib3.Retry(
    connect=1, read=1, status=3, other=0, redirect=False, status_forcelist=(429, 502), backoff_factor=1,
    raise_on_status=False, respect_retry_after_header=False,
)  # fmt: skip
_TOO_MUCH_AT_ONCE = re.compile(r"too many samples|timed out|timeout|exceeded|limit", re.IGNORECASE)
_MATCHER = r'\s*[a-zA-Z_]\w*\s*(?:=~|!~|!=|=)\s*"(?:[^"\\]|\\.)*"\s*'
_NODE = "node, kubernetes_io_hostname, instance"


def label_matchers(text: str) -> str:
    """Check PromQL label matchers, with or without their braces."""
    inner = text.strip().removeprefix("{").removesuffix("}")
    if not re.fullmatch(f"{_MATCHER}(?:,{_MATCHER})*", inner):
        raise BadInput(f'{quoted(text)} is not a list of label matchers, such as cluster="prod",node=~"web-.*"')
    return inner


class Period(Struct, frozen=True):
    end: float
    length_seconds: float
    step_seconds: int

    @property
    def times(self) -> range:
        """Multiples of the step, which a caching query frontend would round them to anyway."""
        first = math.ceil((self.end - self.length_seconds) / self.step_seconds) * self.step_seconds
        return range(first, int(self.end) + 1, self.step_seconds)


def _use_queries(matchers: str, step_seconds: int) -> dict[str, str]:
    """Return a query for each resource: one series for each service pod, and one with no pod for each node's system."""
    ranges = {
        CPU: "rate(container_cpu_usage_seconds_total{{{}}}[{}s])",
        MEMORY: "max_over_time(container_memory_working_set_bytes{{{}}}[{}s])",
    }
    containers = 'container!="",container!="POD",pod!=""'
    queries = {}
    for resource, template in ranges.items():
        # Two scrapes of one kubelet give each container twice, so `max` comes before `sum`.
        by_container = f"max by ({_NODE}, namespace, pod, container)"
        # Batch pods are BestEffort to the kubelet, which shows in their cgroup's path.
        services = template.format(f'{containers},id!~".*besteffort.*",{matchers}', step_seconds)
        all_pods = template.format(f"{containers},{matchers}", step_seconds)
        whole_node = template.format(f'id="/",{matchers}', step_seconds)
        system = f"max by ({_NODE}) ({whole_node}) - sum by ({_NODE}) ({by_container} ({all_pods}))"
        queries[resource] = f"sum by ({_NODE}, namespace, pod) ({by_container} ({services})) or clamp_min({system}, 0)"
    return queries


class _TooMuchAtOnce(BadInput):
    """The server gave up on a query that a shorter range may cure."""


class PrometheusReader:
    def __init__(self, url: str, credentials: ClientCredentials, headers: Mapping[str, str], matchers: str) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except urllib3.exceptions.LocationParseError:
            parts = urllib3.util.Url()
        if parts.auth or "@" in url.partition("//")[2].partition("/")[0]:
            raise BadInput("--prometheus: the URL may not hold credentials; use --user and --password-file")
        if parts.scheme not in ("http", "https") or not parts.host or parts.query or parts.fragment:
            raise BadInput(f"--prometheus: {quoted(url)} is not a URL such as http://localhost:9090")
        self._url, self._credentials, self._headers, self._matchers = url.rstrip("/"), credentials, headers, matchers
        self._http = urllib3.PoolManager(ssl_context=credentials.tls_context(), timeout=_TIMEOUT, retries=_RETRIES)
        self._use, self._value_count = RangeRecording(), 0
        self._requests: dict[str, Nanos] = {}
        self.capacities: dict[str, Nanos] = {}
        """By node, where cAdvisor gives them."""
        self.warnings: set[str] = set()

    def fetch(self, period: Period) -> Iterator[int]:
        """Fetch the period in pieces, and yield the number of steps in each. A piece that is too large is halved."""
        left, piece_steps = period.times, _STEPS_PER_PIECE
        while left:
            try:
                self._fetch_piece(left[:piece_steps])
            except _TooMuchAtOnce:
                if piece_steps == 1:
                    raise
                piece_steps = max(min(piece_steps, len(left)) // 2, 1)
            else:
                yield len(left[:piece_steps])
                left = left[piece_steps:]

    def recording(self, period: Period) -> Recording:
        recording = self._use.recording()
        if not recording.nodes:
            raise BadInput(
                f"{self._url} has no container_cpu_usage_seconds_total or container_memory_working_set_bytes with a "
                f"pod label{' that matches --selector' if self._matchers else ''} from "
                f"{format_time(period.times.start)} to {format_time(period.end)}; does it scrape cAdvisor?"
            )
        recording.requests = self._requests
        return recording

    def _fetch_piece(self, times: range) -> None:
        use = {
            resource: self._query(query, times) for resource, query in _use_queries(self._matchers, times.step).items()
        }
        at_the_end, whole_piece = times[-1:], f"[{len(times) * times.step}s]"
        for position, (resource, machine) in enumerate(((CPU, "machine_cpu_cores"), (MEMORY, "machine_memory_bytes"))):
            capacity = f"max by ({_NODE}) (max_over_time({machine}{{{self._matchers}}}{whole_piece}))"
            for series in self._query(capacity, at_the_end):
                _raise_to(self.capacities, series.node, position, series)
            requests = f'kube_pod_container_resource_requests{{resource="{resource}",{self._matchers}}}'
            by_container = f"max by (namespace, pod, container) (max_over_time({requests}{whole_piece}))"
            for series in self._query(f"sum by (namespace, pod) ({by_container})", at_the_end):
                _raise_to(self._requests, series.pod, position, series)
        for resource, all_series in use.items():
            self._value_count += sum(len(series.values) for series in all_series)
            self._use.add(resource, all_series)
        if self._value_count > MAX_VALUES:
            raise BadInput(f"over {MAX_VALUES:,} values; choose fewer nodes with --selector, or a shorter --since")

    def _query(self, query: str, times: range) -> list[RangeSeries]:
        fields = {"query": query, "start": str(times[0]), "end": str(times[-1]), "step": str(times.step)}
        try:
            with self._http.request(
                "GET",
                f"{self._url}/api/v1/query_range",
                fields=fields,
                headers={"Accept-Encoding": "gzip", **self._headers, **self._credentials.headers()},
                redirect=False,  # credentials go to the named server alone
                preload_content=False,
            ) as reply:
                status, body = reply.status, reply.read(_MAX_REPLY_BYTES + 1)
        except urllib3.exceptions.HTTPError as error:
            cause = error.reason if isinstance(error, urllib3.exceptions.MaxRetryError) else error
            hint = "; name its CA with --certificate-authority" if "CERTIFICATE_VERIFY_FAILED" in str(cause) else ""
            detail = printable(str(cause and (cause.__cause__ or cause))[:300])
            raise BadInput(f"cannot reach Prometheus at {self._url}: {detail}{hint}") from None
        return self._series_in(status, body)

    def _series_in(self, status: int, body: bytes) -> list[RangeSeries]:
        if status in (401, 403):
            raise BadInput(f"{self._url} answered {status}; give valid credentials, as --token-file or --user")
        if 300 <= status < 400 or status == 404:
            raise BadInput(f"{self._url} answered {status}; give the address under which /api/v1/query_range is")
        if len(body) > _MAX_REPLY_BYTES or status == 504:
            raise _TooMuchAtOnce(f"{self._url} cannot answer for one step; choose fewer nodes with --selector")
        try:
            answer = read_answer(body)
        except BadInput as error:
            may_be_cured = status != 200 and _TOO_MUCH_AT_ONCE.search(str(error))
            raise (_TooMuchAtOnce if may_be_cured else BadInput)(f"{self._url} answered {status}: {error}") from None
        self.warnings.update(f"Prometheus says: {warning[:300]}" for warning in answer.warnings[:5])
        return answer.data.result


def _raise_to(amounts: dict[str, Nanos], name: str, resource: int, series: RangeSeries) -> None:
    both = list(amounts.get(name, (0, 0)))
    both[resource] = max([both[resource], *(value or 0 for _, value in series.points())])
    amounts[name] = both[0], both[1]


def request_headers(lines: Sequence[str], user: str | None, password: str) -> dict[str, str]:
    """Return the headers for `--header NAME: VALUE` options, and for basic authentication if there is a user."""
    headers = dict(urllib3.make_headers(basic_auth=f"{user}:{password}".encode().decode("latin-1"))) if user else {}
    for line in lines:
        if not (match := re.fullmatch(r"([A-Za-z0-9-]+): ?([ -~]*)", line)):
            raise BadInput("--header must be like 'X-Scope-OrgID: tenant', in printable ASCII")
        headers[match[1]] = match[2]
    return headers
