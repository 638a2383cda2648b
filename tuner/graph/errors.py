"""The errors of reading a model."""

from registry.errors import TunebookError

# Starts the name of a layer that fails where the source would have raised. The rest says why.
CHECK = "check: "


class ModelError(TunebookError, ValueError):
    """A model cannot be read, or holds something that is not supported."""
