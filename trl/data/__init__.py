"""Data: files read as they are written, prompts and pairs checked, and the loaders that serve them."""
