"""How a workload is run: loop state, checked primitives, rewrites and the trace."""

from registry.schedule.schedule import Schedule as Schedule
from registry.schedule.stage import Loop as Loop, Operand as Operand, Stage as Stage
from registry.schedule.task import Task as Task
from registry.schedule.trace import replay as replay, replay_anchor as replay_anchor
