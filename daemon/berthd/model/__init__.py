"""The immutable values that berthd decides on: Kubernetes objects reduced to what matters, and the policy."""
