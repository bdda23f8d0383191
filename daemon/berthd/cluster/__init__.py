"""The port to the cluster, and its Kubernetes and embedded adapters."""
