"""Rescheduling: moves that are proved before anything is evicted."""
