"""Which schedule applies to a task: the context, its sources, sharing and explanations."""

from registry.dispatch.context import Context, MissWarning, dispatch, resolve
from registry.dispatch.resolution import Candidate, Resolution

__all__ = ["Candidate", "Context", "MissWarning", "Resolution", "dispatch", "resolve"]
