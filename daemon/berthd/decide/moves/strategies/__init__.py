"""The rescheduling strategies, one in each module."""
