"""A simulated cluster in memory, for the demo and for trying berthd without Kubernetes."""
