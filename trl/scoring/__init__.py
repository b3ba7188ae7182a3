"""Scoring: what the trainers ask of a model, with each common prefix computed once."""
