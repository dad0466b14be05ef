"""Refusing a model that is too large for the machine, before any of it is allocated."""

import math
import os

from swinkit._errors import UsageError
from swinkit.models import Config
from swinkit.models.network import meta_model

MAX_PARAMETERS = 50 * 10**9


def require_memory(config: Config) -> None:
    """Each field has a limit of its own, but their product can still be absurd."""
    count = sum(parameter.numel() for parameter in meta_model(config).parameters())
    if count > MAX_PARAMETERS:
        raise UsageError(f"This model would have {count:,} parameters, and the limit is {MAX_PARAMETERS:,}.")
    if 4 * count > (memory := _memory()):
        raise UsageError(
            f"This model would have {count:,} parameters, which take {4 * count / 1e9:,.1f} GB, "
            f"and there are {memory / 1e9:,.1f} GB of memory."
        )


def _memory() -> float:
    """In bytes: the machine's, or the process's limit if that is lower. Windows does not say."""
    try:
        import resource
    except ImportError:
        return math.inf
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min(limit for limit in (os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits) if limit > 0)
