"""Parsers for the text that berthd reads: quantities, cpusets, times, selectors and documents."""
