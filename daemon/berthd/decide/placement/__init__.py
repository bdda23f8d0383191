"""Choosing nodes for pending pods and gangs."""
