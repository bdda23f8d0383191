"""The `berthd` command line: one module for each command, and `render` for what they print."""
