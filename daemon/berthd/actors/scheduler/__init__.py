"""The scheduler actor, which places pending pods."""
