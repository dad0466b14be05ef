"""One file for each library whose blocks can be taken over. None of the libraries is imported.

An adapter recognises a block by its attributes, not by its class, because many projects copy a class. Of the adapters
that recognise a block, the first that passes the probe is used.
"""

from swinkit.integrations.libraries import official, openmmlab, timm, torchvision, transformers
from swinkit.integrations.libraries.base import Adapter

ADAPTERS: tuple[type[Adapter], ...] = (
    timm.Timm,
    torchvision.Torchvision,
    transformers.Transformers,
    transformers.TransformersSelfAttention,
    openmmlab.OpenMMLab,
    official.Classification,
    official.Detection,
    official.Restoration,
)
