"""The kubelet's admission rules: hints, merge and allocation."""
