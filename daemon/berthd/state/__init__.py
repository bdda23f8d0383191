"""The cache's stores, the ledger, the snapshot and the session overlay."""
