"""Refusing a model that is too large for the machine, since Linux would grant the memory and then kill the process."""

from swinkit._device import physical_memory
from swinkit._errors import UsageError
from swinkit.models import Config
from swinkit.models.network import meta_model

MAX_PARAMETERS = 50 * 10**9


def require_memory(config: Config, copies: int = 1) -> None:
    """Each field has a limit of its own, but their product can still be absurd."""
    count, memory = sum(parameter.numel() for parameter in meta_model(config).parameters()), physical_memory()
    width = f" and width {vars(config)['width']:,}" if "width" in vars(config) else ""
    model = f"A model of {config.num_classes:,} outputs{width} has {count:,} parameters"
    if 4 * copies * count > memory:
        raise UsageError(f"{model}, which do not fit in this machine's {memory / 1e9:.0f} GB. Choose a smaller one.")
    if count > MAX_PARAMETERS:
        raise UsageError(f"{model}, and the limit is {MAX_PARAMETERS:,}.")
