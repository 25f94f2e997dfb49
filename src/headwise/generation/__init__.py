"""Generating text: the cache, the token loop, beam search, drafts and sampling."""
