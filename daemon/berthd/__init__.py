"""berthd lets latency-sensitive and batch workloads share Kubernetes nodes."""

__version__ = "0.1.0"
