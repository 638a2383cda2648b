"""The errors of reading a model."""

from registry.errors import TunebookError


class ModelError(TunebookError, ValueError):
    """A model cannot be read, or holds something that is not supported."""
