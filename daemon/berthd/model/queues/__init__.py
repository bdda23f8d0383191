"""The queue tree, and a reader for each source of queues."""
