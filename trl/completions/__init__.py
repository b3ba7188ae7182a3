"""The files in which `log_completions` keeps completions."""
