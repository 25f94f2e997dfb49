"""What heads do, and how much each one matters."""
