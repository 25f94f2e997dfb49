"""Choosing heads and units to remove, repairing what is left, and distilling."""
