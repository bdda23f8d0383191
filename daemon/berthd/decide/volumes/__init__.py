"""Decides where a pod's volumes let it run, and which PersistentVolume each of its unbound claims gets."""
