"""A small blocking client for a test's own API server. It shares no code with berthd's."""

import http.client
import json
import select
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

_PATCH_TYPES = {
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
    "json": "application/json-patch+json",
}


class ApiError(Exception):
    def __init__(self, status, text):
        super().__init__(f"{status}: {text[:2000]}")
        self.status = status


class Api:
    """A `kind` is spelt `Pod`, `pods`, or with its group where two share a name: `podgroups.scheduling.volcano.sh`.

    A `key` is `name` (in the namespace `default`, if the kind has namespaces) or `namespace/name`.
    """

    def __init__(self, port, authority, token):
        self.port, self.token = port, token
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.tls.load_verify_locations(authority)
        self._local = threading.local()
        self._resources = {}
        self._workers = ThreadPoolExecutor(8)

    def call(self, method, path, body=None, content_type="application/json"):
        """The reply's JSON, or `ApiError`."""
        connection = getattr(self._local, "connection", None)
        if connection is None:
            connection = self._local.connection = self._connect()
        if connection.sock and _has_news(connection.sock):  # On an idle connection, that is the server hanging up.
            connection.close()
        try:
            payload = None if body is None else json.dumps(body).encode()
            connection.request(method, path, payload, self._headers() | {"Content-Type": content_type})
            reply = connection.getresponse()
            text = reply.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise ApiError(0, repr(error)) from None
        if reply.status >= 300:
            raise ApiError(reply.status, text.decode(errors="replace"))
        return json.loads(text) if "json" in reply.getheader("Content-Type", "") else text.decode()

    def create(self, *objects):
        """Create objects, or lists of them, in order; returns the last as stored. A `status` is kept, as given."""
        stored = None
        for item in objects:
            stored = self.create(*item) if isinstance(item, list | tuple) else self._create(item)
        return stored

    def create_all(self, objects):
        """Create many at once, in no order."""
        return self.in_parallel(self._create, objects)

    def in_parallel(self, function, items):
        return list(self._workers.map(function, items))

    def apply(self, *objects):
        """Create or replace, status included."""
        for item in objects:
            path = self._path_of(item, item["metadata"]["name"])
            stored = self.call("PATCH", f"{path}?fieldManager=test&force=true", item, "application/apply-patch+yaml")
            self._keep_status(item, stored)

    def get(self, kind, key):
        """The object, or None."""
        try:
            return self.call("GET", self.path(kind, key))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def list(self, kind, namespace="", **query):
        return self.call("GET", f"{self.path(kind, namespace + '/')}?{urlencode(query)}")["items"]

    def patch(self, kind, key, body, subresource="", style="merge"):
        return self.call("PATCH", f"{self.path(kind, key)}/{subresource}".rstrip("/"), body, _PATCH_TYPES[style])

    def delete(self, kind, key, grace=0, uid=None):
        """At once, unless `grace` is a number of seconds or None for the object's own. Returns whether it existed."""
        options = {"gracePeriodSeconds": grace, "preconditions": {"uid": uid}}
        try:
            self.call("DELETE", self.path(kind, key), options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return False
        return True

    @contextmanager
    def watch(self, kind, metadata_only=False, **query):
        """An iterator of events, and a function with which another thread can end it."""
        connection = self._connect(timeout=None)
        try:
            accept = "application/json" + (";as=PartialObjectMetadata;g=meta.k8s.io;v=v1" if metadata_only else "")
            path = f"{self.path(kind, '/')}?watch=1&{urlencode(query)}"
            connection.request("GET", path, headers=self._headers() | {"Accept": accept})
            handle = connection.sock
            reply = connection.getresponse()
            if reply.status != 200:
                raise ApiError(reply.status, reply.read().decode())
            yield (json.loads(line) for line in reply if line.endswith(b"\n")), lambda: _hang_up(handle)
        finally:
            connection.close()

    def path(self, kind, key):
        version, resource = self._resource(kind)
        namespace, slash, name = key.rpartition("/")
        namespace = namespace if slash else "default"
        scope = f"/namespaces/{namespace}" if resource["namespaced"] and namespace else ""
        return f"{_root(version)}{scope}/{resource['name']}/{name}".rstrip("/")

    def _create(self, item):
        return self._keep_status(item, self.call("POST", self._path_of(item, ""), item))

    def _keep_status(self, item, stored):
        if (
            not item.get("status")
            or stored.get("status") == item["status"]
            or item["kind"] == "CustomResourceDefinition"
        ):
            return stored
        if item["kind"] == "Node" and stored["status"].get("allocatable") == item["status"].get("allocatable"):
            return stored
        path = self._path_of(item, stored["metadata"]["name"])
        return self.call("PATCH", f"{path}/status", {"status": item["status"]}, _PATCH_TYPES["merge"])

    def _path_of(self, item, name):
        namespace = item["metadata"].get("namespace", "default")
        return self.path((item["apiVersion"], item["kind"]), f"{namespace}/{name}")

    def _resource(self, kind):
        if kind not in self._resources:
            self._discover([kind[0]] if isinstance(kind, tuple) else self._preferred_versions(), isinstance(kind, str))
        if kind not in self._resources:
            raise ApiError(404, f"the server has no kind {kind}")
        return self._resources[kind]

    def _preferred_versions(self):
        return ["v1", *(group["preferredVersion"]["groupVersion"] for group in self.call("GET", "/apis")["groups"])]

    def _discover(self, versions, preferred):
        for version in versions:
            try:
                resources = self.call("GET", _root(version))["resources"]
            except ApiError as error:
                if error.status != 404:
                    raise
                continue
            for resource in resources:
                if "/" not in resource["name"]:
                    spellings = [resource["kind"], resource["name"], f"{resource['name']}.{version.split('/')[0]}"]
                    for spelling in [(version, resource["kind"]), *(spellings if preferred else [])]:
                        self._resources.setdefault(spelling, (version, resource))

    def _connect(self, timeout=90):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self.tls, timeout=timeout)

    def _headers(self):
        return {"Authorization": f"Bearer {self.token}"}


def key_of(item):
    """`namespace/name`, or `name` for an object without a namespace."""
    return f"{item['metadata'].get('namespace', '')}/{item['metadata']['name']}".lstrip("/")


def _root(version):
    return f"/apis/{version}" if "/" in version else f"/api/{version}"


def _has_news(handle):
    poll = select.poll()
    poll.register(handle, select.POLLIN)
    return bool(poll.poll(0))


def _hang_up(handle):
    with suppress(OSError):
        socket.socket.shutdown(handle, socket.SHUT_RDWR)
