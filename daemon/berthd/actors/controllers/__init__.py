"""Small control loops, each an actor of its own."""
