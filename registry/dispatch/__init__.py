"""Which schedule applies to a task: the context, its sources, sharing and explanations."""

from registry.dispatch.context import (
    Context as Context,
    MissWarning,
    dispatch as dispatch,
    resolve as resolve,
)
from registry.dispatch.resolution import Candidate as Candidate, Resolution as Resolution

__all__ = ["MissWarning"]
