"""Users' files, as examples and batches."""
