"""How a workload is run: loop state, checked primitives, rewrites and the trace."""

from registry.schedule.schedule import Schedule
from registry.schedule.stage import Loop, Operand, Stage
from registry.schedule.task import Task
from registry.schedule.trace import replay, replay_anchor

__all__ = ["Loop", "Operand", "Schedule", "Stage", "Task", "replay", "replay_anchor"]
