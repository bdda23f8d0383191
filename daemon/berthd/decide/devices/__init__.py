"""Allocates the devices of ResourceClaims."""
