"""Telling one set of weights from another."""

import zlib
from itertools import chain

import torch
from torch import nn


def checksum_of(model: nn.Module) -> int:
    """A CRC-32 of the parameters and buffers. It notices a change, and is no defence against a forgery."""
    checksum = 0
    for tensor in chain(model.parameters(), model.buffers()):
        checksum = zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
