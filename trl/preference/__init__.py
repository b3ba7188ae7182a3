"""Reward training: what it needs from a model, a collator and a dataset of pairs."""
