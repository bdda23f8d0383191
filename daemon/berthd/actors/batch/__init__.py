"""The batch calculator actor, which keeps each Node's batch resources current."""
