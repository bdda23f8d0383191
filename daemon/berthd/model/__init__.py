"""Values: quantities, selectors, Kubernetes objects as narrow Structs, and the policy."""
