"""Choose the key-value heads that need their whole cache, and judge the choice."""
