"""Whole models: patching them, finding and removing their heads, saving them."""
