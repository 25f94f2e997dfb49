"""What each head causes: activation patching, and direct effects on the logits."""
