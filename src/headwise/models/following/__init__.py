"""Find the structure of a module that no adapter knows, by following one forward pass."""
