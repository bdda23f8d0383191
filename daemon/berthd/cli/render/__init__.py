"""Prints the commands' answers in a terminal."""
