"""A real Kubernetes control plane on loopback, with no kubelet.

Tests in tests/e2e/ get it through the fixtures `cluster` (this module's `ControlPlane`, emptied after each test),
`berthd` (starts the real daemon), `kubelet` (a stand-in) and `proxy` (faults between berthd and the API server):

    def test_a_pod_is_bound(cluster, berthd):
        cluster.create(node("n1"), pod("web"))
        berthd("[scheduler]\\n...")
        assert cluster.wait_bound("web") == "n1"
        assert overcommitted(cluster) == []

The programs are looked for in $BERTHD_KUBE_BIN, then in .tools/kube/bin, then on PATH. One etcd and one API server
serve a whole run. They start with config/rbac.yaml, config/crds/ and whichever CRDs of other projects are in `SHARED`,
and `wipe` puts etcd back to that state directly, so no finalizer or terminating namespace outlives a test.
"""

import base64
import json
import os
import shutil
import subprocess
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support.api import Api, ApiError, key_of
from tests.support.objects import REPOSITORY, SHARED
from tests.support.process import Process, free_port
from tests.support.waiting import eventually

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")
HOW_TO_GET_THEM = (
    "install them with `micromamba create -p .tools/kube -c conda-forge kubernetes-server kubernetes-client etcd`, "
    "or set BERTHD_KUBE_BIN to a directory that holds them"
)
WORKLOAD_CONTROLLERS = ("disruption", "deployment", "replicaset", "statefulset", "job", "garbagecollector", "namespace")
VOLUME_CONTROLLERS = ("persistentvolume-binder", "ephemeral-volume", "pvc-protection", "pv-protection")

_DRA_GATES = (
    "ConsumableCapacity",
    "DeviceBindingConditions",
    "DeviceTaints",
    "ExtendedResource",
    "PartitionableDevices",
)
"""Off in Kubernetes 1.34, and on from 1.36."""
_TOKENS = {"admin": '"system:masters"', "system:kube-scheduler": ""}
_SERVERS_OWN_KEYS = tuple(
    f"/registry/{prefix}".encode()
    for prefix in (
        "apiregistration.k8s.io/",
        "configmaps/kube-system/extension-apiserver",
        "configmaps/kube-system/kube-apiserver",
        "flowschemas/",
        "leases/kube-system/apiserver-",
        "masterleases/",
        "prioritylevelconfigurations/",
        "ranges/",
        "servicecidrs/",
    )
)


def find_program(name):
    places = [os.environ.get("BERTHD_KUBE_BIN"), str(REPOSITORY / ".tools/kube/bin"), os.environ.get("PATH")]
    found = shutil.which(name, path=os.pathsep.join(filter(None, places)))
    return found and os.path.abspath(found)


def why_unavailable():
    """What is missing and how to get it, or nothing."""
    missing = [name for name in PROGRAMS if not find_program(name)]
    return f"no real control plane: {', '.join(missing)} not found; {HOW_TO_GET_THEM}" if missing else ""


def read_manifests(*paths):
    documents = (item for path in paths for item in yaml.load_all(Path(path).read_text(), yaml.CSafeLoader))
    return [item for item in documents if item]


class ControlPlane(Api):
    """The programs, and an administrator's client for them (see `Api`). Use it in a `with`."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.processes = []
        """What was started since the last wipe."""
        self._started = 0
        self._core = []

    def __enter__(self):
        try:
            self._start_core()
            self._install()
            self._baseline = self._stored_keys()
            self._baseline_values = {item["key"]: item["value"] for item in self._etcd_range(keys_only=False)}
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in [*self.processes, *reversed(self._core)]:
            process.kill()
        shutil.rmtree(self.directory / "etcd", ignore_errors=True)

    # What tests ask most.

    def node_of(self, pod_key):
        return (self.get("pods", pod_key) or {"spec": {}})["spec"].get("nodeName")

    def wait_bound(self, pod_key, timeout=60):
        """The pod's node, once it has one."""
        try:
            return eventually(lambda: self.node_of(pod_key), timeout=timeout)
        except AssertionError:
            raise AssertionError(f"{pod_key} was not bound in {timeout}s: {self.condition(pod_key)}") from None

    def wait_pending(self, pod_key, saying="", timeout=60):
        """The pod's `PodScheduled` condition, once it is false with that text in its message."""

        def refusal():
            condition = self.condition(pod_key)
            assert condition.get("status") == "False" and saying in condition.get("message", ""), condition
            return condition

        return eventually(refusal, f"{pod_key} to be refused with {saying!r}", timeout)

    def condition(self, pod_key, type="PodScheduled"):
        conditions = (self.get("pods", pod_key) or {}).get("status", {}).get("conditions", [])
        return next((condition for condition in conditions if condition["type"] == type), {})

    def bound(self, **query):
        """Node by `namespace/name`, for all bound pods."""
        return {key_of(pod): pod["spec"]["nodeName"] for pod in self.list("pods", **query) if "nodeName" in pod["spec"]}

    def events(self, name=None, reason=None):
        """Events (`reason`, `note`, `regarding`), of all objects or of those with that name."""
        events = self.list("events.events.k8s.io")
        return [e for e in events if name in (None, e["regarding"].get("name")) and reason in (None, e.get("reason"))]

    def create_namespace(self, name, labels=None):
        return self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})

    def create_priority_class(self, name, value, **fields):
        """A pod can have a priority only through one of these."""
        header = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}}
        self.create({**header, "value": value, **fields})
        spec = {"priorityClassName": name, "containers": [{"name": "app", "image": "pause"}]}
        trial = {"metadata": {"generateName": "trial-"}, "spec": spec}
        self._until_it_works(lambda: self.call("POST", "/api/v1/namespaces/kube-system/pods?dryRun=All", trial))

    def kubectl(self, *arguments, stdin=None):
        """Its output; a failure is an `AssertionError`."""
        options = ["--kubeconfig", self.admin_kubeconfig, "--cache-dir", self.directory / "kubectl"]
        command = [find_program("kubectl"), *options, *arguments]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    # Kinds of other projects.

    def require_crd(self, name):
        """Skip the test unless the CRD (`plural.group`) is installed."""
        import pytest

        if name not in self.crds:
            pytest.skip(f"the CRD {name} belongs to another project and is not in {SHARED / 'crds'}")

    def install_crds(self, *definitions):
        self.create(*definitions)
        for definition in definitions:
            spec = definition["spec"]
            version = next(version["name"] for version in spec["versions"] if version["served"])
            kind = (f"{spec['group']}/{version}", spec["names"]["kind"])
            self._until_it_works(lambda kind=kind: self.list(kind))

    def remove_crd(self, name):
        """Returns its definition, for `install_crds`. A wipe brings it back as well."""
        self.delete("customresourcedefinitions", name)
        eventually(lambda: not self.get("customresourcedefinitions", name), f"{name} to go")
        return self.crds.get(name)

    # Credentials.

    def token_for(self, service_account="kube-system/berthd", **spec):
        request = {"spec": {"expirationSeconds": 86400, **spec}}
        return self.call("POST", f"{self.path('serviceaccounts', service_account)}/token", request)["status"]["token"]

    def account(self, name, *cluster_roles):
        """The token of a new service account in kube-system that has these roles and no others."""
        self.apply(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": "kube-system"}}
        )
        for role in cluster_roles:
            self.apply(
                {
                    "apiVersion": "rbac.authorization.k8s.io/v1",
                    "kind": "ClusterRoleBinding",
                    "metadata": {"name": f"test-{name}-{role}"},
                    "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
                    "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": "kube-system"}],
                }
            )
        return self._until_it_works(lambda: self.token_for(f"kube-system/{name}"))

    def client_certificate(self, user):
        """The paths of a certificate that the API server takes for this user, and of its key."""
        key, paths = ec.generate_private_key(ec.SECP256R1()), (self.new_path(user, "crt"), self.new_path(user, "key"))
        paths[0].write_bytes(self._certify(user, key))
        paths[1].write_bytes(_pem(key))
        return paths

    def kubeconfig(self, token=None, *, server=None, user=None):
        """A new kubeconfig file; by default for berthd's own service account, under the shipped RBAC."""
        cluster = {"server": server or self.url, "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token or self.token_for()} if user is None else user}],
        }
        path = self.new_path("kubeconfig", "yaml")
        path.write_text(yaml.safe_dump(config))
        return path

    # The other programs. They run until the next wipe.

    def start_controllers(self, *names):
        """kube-controller-manager, with these controllers or else `WORKLOAD_CONTROLLERS`. Fewer start sooner."""
        return self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.admin_kubeconfig}",
            f"--controllers={','.join(names or WORKLOAD_CONTROLLERS)}",
            *("--secure-port=0", "--leader-elect=false", "--kube-api-qps=500", "--kube-api-burst=500"),
            "--pvclaimbinder-sync-period=1s",
        )

    def start_scheduler(self, config=None, *flags):
        """kube-scheduler as its usual user. `config`, a dictionary or YAML text, is a KubeSchedulerConfiguration."""
        config = (yaml.safe_load(config) if isinstance(config, str) else config) or {}
        kubeconfig = str(self.kubeconfig("system:kube-scheduler-token"))
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            **config,
            "clientConnection": {**config.get("clientConnection", {}), "kubeconfig": kubeconfig},
            "leaderElection": {"leaderElect": False},
        }
        path = self.new_path("scheduler", "yaml")
        path.write_text(yaml.safe_dump(config))
        return self._start("kube-scheduler", f"--config={path}", "--secure-port=0", *flags)

    def restart_api_server(self):
        self.api_server.kill()
        self.api_server.launch()
        self._wait_until_ready()

    def new_path(self, stem, extension):
        self._started += 1
        return self.directory / f"{stem}-{self._started}.{extension}"

    def wipe(self):
        """End what the test started, and put every object back as it was at the start."""
        while self.processes:
            self.processes.pop().kill()
        if not self.api_server.running:
            self.restart_api_server()
        stored = self._stored_keys()
        changed = [key for key, revision in self._baseline.items() if stored.get(key) != revision]
        steps = [{"requestDeleteRange": {"key": key}} for key in stored.keys() - self._baseline.keys()]
        steps += [{"requestPut": {"key": key, "value": self._baseline_values[key]}} for key in changed]
        for start in range(0, len(steps), 128):
            self._etcd("txn", {"success": steps[start : start + 128]})
        if changed:
            self._baseline = {key: revision for key, revision in self._stored_keys().items() if key in self._baseline}
            for name in self.crds:
                self._until_it_works(lambda name=name: self.list(name))

    def count_stored(self, plural):
        """How many pods or events there are, at almost no cost to the API server."""
        span = {"key": _base64(f"/registry/{plural}/".encode()), "range_end": _base64(f"/registry/{plural}0".encode())}
        return int(self._etcd("range", {**span, "count_only": True}).get("count", 0))

    def _start(self, program, *flags, core=False):
        process = Process([find_program(program), *flags], self.new_path(program, "log"))
        (self._core if core else self.processes).append(process)
        return process

    def _start_core(self):
        self._etcd_port, port = free_port(), free_port()
        etcd_url, peer_url = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{free_port()}"
        self.url, self.authority = f"https://127.0.0.1:{port}", self.directory / "certs/apiserver.crt"
        (self.directory / "accounts.key").write_bytes(_pem(ec.generate_private_key(ec.SECP256R1())))
        self._clients_key = ec.generate_private_key(ec.SECP256R1())
        (self.directory / "clients.crt").write_bytes(self._certify("clients", self._clients_key))
        tokens = (f"{user}-token,{user},{user},{groups}".rstrip(",") for user, groups in _TOKENS.items())
        (self.directory / "tokens.csv").write_text("\n".join(tokens))
        self._start(
            "etcd",
            *("--data-dir=etcd", "--unsafe-no-fsync", f"--initial-cluster=default={peer_url}"),
            *("--heartbeat-interval=20", "--election-timeout=100"),
            *(f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"),
            *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
            core=True,
        )
        eventually(self._etcd_answers, "etcd")
        self.api_server = self._start(
            "kube-apiserver",
            *(f"--etcd-servers={etcd_url}", "--bind-address=127.0.0.1", f"--secure-port={port}", "--cert-dir=certs"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/16"),
            *("--service-account-issuer=https://127.0.0.1", "--service-account-key-file=accounts.key"),
            *("--service-account-signing-key-file=accounts.key", "--client-ca-file=clients.crt"),
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            f"--feature-gates={','.join(f'DRA{gate}=true' for gate in _DRA_GATES)}",
            "--runtime-config=resource.k8s.io/v1alpha3=true",
            core=True,
        )
        eventually(lambda: self.api_server.check_running() or (self.directory / "certs/apiserver.key").exists())
        super().__init__(port, self.authority, "admin-token")
        self.admin_kubeconfig = self.kubeconfig(self.token)
        self._wait_until_ready()

    def _certify(self, name, key):
        now, day = datetime.now(UTC), timedelta(days=1)
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={text}") for text in ("clients", name))
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, now - day, now + day)
        builder = builder.add_extension(x509.BasicConstraints(ca=key is self._clients_key, path_length=None), True)
        return builder.sign(self._clients_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def _install(self):
        for namespace in ("default", "kube-system", "kube-public", "kube-node-lease"):
            eventually(lambda namespace=namespace: self.get(("v1", "Namespace"), namespace))
        files = sorted([*(REPOSITORY / "config/crds").glob("*.yaml"), *(SHARED / "crds").glob("*.yaml")])
        definitions = (item for item in read_manifests(*files) if item["kind"] == "CustomResourceDefinition")
        self.crds = {definition["metadata"]["name"]: definition for definition in definitions}
        self.install_crds(*self.crds.values())
        self.create(read_manifests(*REPOSITORY.glob("config/rbac.yaml")))

    def _wait_until_ready(self):
        self._until_it_works(lambda: self.api_server.check_running() or self.call("GET", "/readyz"), timeout=240)

    def _until_it_works(self, action, timeout=60):
        def attempt():
            try:
                return [action()]
            except ApiError as error:
                raise AssertionError(str(error)) from None

        return eventually(attempt, "the API server", timeout)[0]

    def _etcd_answers(self):
        self._core[0].check_running()
        try:
            return self._etcd("range", {"key": _base64(b"/")})
        except OSError:
            return None

    def _stored_keys(self):
        items = self._etcd_range(keys_only=True)
        return {
            i["key"]: i["mod_revision"] for i in items if not base64.b64decode(i["key"]).startswith(_SERVERS_OWN_KEYS)
        }

    def _etcd_range(self, keys_only):
        everything = {"key": _base64(b"/registry/"), "range_end": _base64(b"/registry0"), "keys_only": keys_only}
        return self._etcd("range", everything)["kvs"]

    def _etcd(self, verb, body):
        with closing(HTTPConnection("127.0.0.1", self._etcd_port, timeout=60)) as connection:
            connection.request("POST", f"/v3/kv/{verb}", json.dumps(body))
            reply = connection.getresponse()
            text = reply.read()
        assert reply.status == 200, text
        return json.loads(text)


def _base64(raw):
    return base64.b64encode(raw).decode()


def _pem(key):
    return key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
