"""Generating text: the cache, the token loop, drafts and sampling."""
