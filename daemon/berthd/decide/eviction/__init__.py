"""Which pods may be evicted. Every planner asks here, and the allocator asks again."""
