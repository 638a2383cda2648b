"""From a schedule to loop IR. `driver` lists the passes in order."""

from tuner.lower.driver import lower as lower
