"""Works out the pods of a SparkApplication, which gives cores and heap sizes instead of pod templates."""

import re
from typing import Any

import msgspec

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import CPU, MEMORY, Quantity
from berthd.model.formats.wire import Wire, decode

_LEAST_OVERHEAD_MIB = 384
_JVM_SIZE = re.compile(r"([0-9]{1,15})(?:([kmgt])b?)?", re.IGNORECASE)
_POD_FIELDS = ("nodeSelector", "affinity", "tolerations", "schedulerName", "priorityClassName", "hostNetwork")


class _Gpu(Wire):
    name: str
    quantity: int


class _SparkRole(Wire):
    cores: int | None = None
    core_request: Quantity | None = None
    memory: str | int | None = None
    memory_overhead: str | int | None = None
    instances: int | None = None
    gpu: _Gpu | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _DynamicAllocation(Wire):
    enabled: bool = False
    initial_executors: int = 0
    min_executors: int = 0


class _SparkSpec(Wire):
    driver: _SparkRole
    executor: _SparkRole
    type: str = ""
    memory_overhead_factor: str | float | None = None
    node_selector: dict[str, str] = {}
    batch_scheduler: str = ""
    spark_conf: dict[str, str] = {}
    dynamic_allocation: _DynamicAllocation | None = None


def _mebibytes(size: str | int) -> int:
    """Parse a size as Spark does: `512m` is 512 MiB, and so is `512`."""
    if not (match := _JVM_SIZE.fullmatch(str(size))):
        raise BadInput(f"{quoted(size)} is not a size that Spark takes (such as 512m or 4g)")
    return int(match[1]) << 10 * "kmgt".index((match[2] or "m").lower()) >> 10


def _memory_mebibytes(app: _SparkSpec, name: str, role: _SparkRole) -> int:
    conf = app.spark_conf
    heap = _mebibytes(role.memory or conf.get(f"spark.{name}.memory", "1g"))
    factor = (
        conf.get(f"spark.{name}.memoryOverheadFactor")
        or app.memory_overhead_factor
        or conf.get("spark.kubernetes.memoryOverheadFactor", 0.4 if app.type in ("Python", "R") else 0.1)
    )
    if not re.fullmatch(r"[0-9]{0,3}\.?[0-9]{1,17}", str(factor)):
        raise BadInput(f"memoryOverheadFactor {quoted(factor)} is not a number such as 0.2")
    given = role.memory_overhead or conf.get(f"spark.{name}.memoryOverhead")
    total = heap + (_mebibytes(given) if given else max(int(heap * float(factor)), _LEAST_OVERHEAD_MIB))
    if name == "executor" and app.type == "Python":
        total += _mebibytes(conf.get("spark.executor.pyspark.memory", 0))
    if name == "executor" and conf.get("spark.memory.offHeap.enabled") == "true":
        size = conf.get("spark.memory.offHeap.size", "0")
        total += _mebibytes(size) >> 20 if size.isdigit() else _mebibytes(size)  # this one's unit is the byte
    return total


def _template(app: _SparkSpec, name: str, role: _SparkRole, given: dict[str, Any]) -> dict[str, Any]:
    conf = app.spark_conf
    cpu = role.core_request or conf.get(f"spark.kubernetes.{name}.request.cores")
    limits = {MEMORY: f"{_memory_mebibytes(app, name, role)}Mi"} | (
        {role.gpu.name: str(role.gpu.quantity)} if role.gpu else {}
    )
    resources = {"requests": {CPU: cpu or role.cores or conf.get(f"spark.{name}.cores", 1)}, "limits": limits}
    own = given.get("template")
    spec = {
        **(own["spec"] if isinstance(own, dict) and isinstance(own.get("spec"), dict) else {}),
        **({"schedulerName": app.batch_scheduler} if app.batch_scheduler else {}),
        **({"nodeSelector": app.node_selector} if app.node_selector else {}),
        **{key: given[key] for key in _POD_FIELDS if key in given},
        "containers": [{"name": name, "resources": resources}],
    }
    return {"metadata": {"labels": role.labels | {"spark-role": name}, "annotations": role.annotations}, "spec": spec}


def with_spark_templates(spec: dict[str, Any]) -> dict[str, Any]:
    """Return the spec with the templates of the driver and the executors, and the executors' initial count."""
    app = decode(msgspec.json.encode(spec), _SparkSpec)
    count, dynamic = app.executor.instances, app.dynamic_allocation
    if count is None and (text := app.spark_conf.get("spark.executor.instances")):
        count = decode(text, int)
    if dynamic and dynamic.enabled:
        count = max(count or 0, dynamic.initial_executors, dynamic.min_executors)
    return spec | {
        "driver": {"template": _template(app, "driver", app.driver, spec["driver"])},
        "executor": {"template": _template(app, "executor", app.executor, spec["executor"]), "instances": count},
    }
