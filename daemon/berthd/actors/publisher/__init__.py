"""The publisher actor, which records events and writes Kubernetes Events."""
