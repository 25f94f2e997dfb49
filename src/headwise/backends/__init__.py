"""The ways to compute attention, and the choice among them."""

from headwise.backends import mask_trees  # noqa: F401 (importing it registers the masks with torch)
