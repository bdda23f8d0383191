"""Preemption: who must leave so that a pending pod fits."""
