"""The ledger that relates each node's topology reports to the pods that came and went since."""
