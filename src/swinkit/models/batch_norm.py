"""The batch norm that backbones and heads share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class BatchNorm(nn.BatchNorm2d):
    """Uses its running statistics when a batch has only one value for each channel: one image, pooled to 1 x 1."""

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type == "mps":  # its backward can be wrong on channels-last input: pytorch/pytorch#175189
            input = input.contiguous()
        if self.training and input.numel() == self.num_features:
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


def fold(weight: Tensor, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that does the work of this one and of the norm after it, in eval mode."""
    assert norm.running_mean is not None and norm.running_var is not None
    factor = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    return weight * factor[:, None, None, None], norm.bias - norm.running_mean * factor
