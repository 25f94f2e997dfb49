"""What each head does, measured against chance."""
