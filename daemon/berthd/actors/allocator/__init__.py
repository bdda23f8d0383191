"""The allocator actor, which checks each plan again and holds its room."""
