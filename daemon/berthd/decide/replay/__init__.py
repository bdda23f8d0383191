"""Runs a batch policy over recorded use, to show how much it offers and how often that would have been too much."""
