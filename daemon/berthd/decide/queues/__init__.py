"""Queues: who is in which, what each uses, and whose turn it is."""
