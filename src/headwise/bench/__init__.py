"""Timing a model against its stock self."""
