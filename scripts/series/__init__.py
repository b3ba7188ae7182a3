"""Turns the pinned upstream wheel and the patch series into a `trl` package, and edits back into patches."""


class SeriesError(Exception):
    """A failure whose message is all that the user needs to see."""
