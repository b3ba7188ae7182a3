"""Runs rows of tokens through a model with each common prefix computed once."""
