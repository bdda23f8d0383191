"""What is free in a node's zones, given its ledger and its pods, and whether one more pod is safe there."""
