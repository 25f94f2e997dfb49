"""What any part may need: atomic files, optional imports, timing and the machine."""
