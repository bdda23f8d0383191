"""The objects of Dynamic Resource Allocation: devices, their classes, and the claims on them."""
