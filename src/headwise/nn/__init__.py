"""The attention layer and its parts."""
