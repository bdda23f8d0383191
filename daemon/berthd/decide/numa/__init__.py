"""Works out what is free in a node's NUMA zones, and whether the kubelet would admit one more pod there."""
