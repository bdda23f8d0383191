"""The HTTP side: ingestion, extenders, the read API and the status page."""
