"""Checkpoints: which one a run resumes from, and what it needs beyond `Trainer`'s files to go on exactly."""
