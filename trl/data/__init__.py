"""Data: local files, read as they are written."""
