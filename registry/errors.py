"""The errors that a user can mend."""


class TunebookError(Exception):
    """Base of every error whose message says what to change."""


class WorkloadError(TunebookError, ValueError):
    """A computation is defined wrongly."""


class SpecError(WorkloadError):
    """A text spec or a workload file cannot be read."""


class ModelError(TunebookError, ValueError):
    """A model cannot be read, or holds something that is not supported."""


class FallbackWarning(UserWarning):
    """Another runtime takes a whole model, and none of our kernels run."""


class TargetError(TunebookError, ValueError):
    """A target is unknown, or its kernels cannot run on this machine."""


class ScheduleError(TunebookError, ValueError):
    """A schedule step is illegal, or a trace does not replay."""


class RegistryError(TunebookError):
    """A registry cannot be opened, read or written."""


class DispatchError(TunebookError):
    """A request has no answer, or a source of answers failed."""


class ArgumentError(TunebookError, ValueError, TypeError):
    """A kernel or a function was called with the wrong arguments."""


class TuningError(TunebookError):
    """A tuning run cannot start or go on."""
