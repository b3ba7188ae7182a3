"""Reward training: what it needs from a model, and how it weighs pairs."""
