"""Where a pod's volumes let it run, and which volume each of its unbound claims gets."""
