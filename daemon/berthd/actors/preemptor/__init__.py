"""The preemptor actor, which evicts for pods that cannot be placed."""
