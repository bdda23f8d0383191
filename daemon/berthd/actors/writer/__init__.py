"""The writer actor, which sends binds, evictions and other writes to the API server."""
