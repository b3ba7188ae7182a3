"""Prompts: what GRPO and RLOO are fed, and in which order."""
