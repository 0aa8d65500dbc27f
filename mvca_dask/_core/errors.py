"""The errors that a user can mend, and the package's warning."""


class InputError(ValueError):
    """The data, a path or a parameter is wrong. The message names the cause."""


class BudgetError(InputError):
    """The job cannot fit in ``mvca.memory``. The message gives the figures."""


class NoRowsError(InputError):
    """A shard of a table has no rows. A stack passes over it."""


class ClusterError(RuntimeError):
    """The cluster did not start, or its workers cannot do the job."""


class FitWarning(UserWarning):
    """The fit ended, but its result may not be the one that was wanted."""
