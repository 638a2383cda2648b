"""Another name for `registry.target.gpu`."""

from registry.target.gpu import *  # noqa: F403
