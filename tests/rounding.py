"""The rounding of the packed kernel's precisions, in plain torch."""

import torch
import torch.nn.functional as F

from swinkit.ops import reference

CHUNK = 384
SUMS_IN_16_BITS = ("avx2", "avx512")  # the builds that have no VNNI


def round_activations(x):
    """Each token's range, zero included, takes 254 steps, and zero is one of them."""
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    step = ((high - low) / 254).clamp(min=1e-300)
    return (x / step).round() * step


def round_weights(weight, build):
    if build in SUMS_IN_16_BITS:
        # Of each 16 channels, 0, 1, 4, 5 and so on share one sum, and 2, 3, 6, 7 and so on the other.
        groups = F.pad(weight, (0, -weight.shape[1] % 16)).unflatten(1, (-1, 4, 2, 2))
        step = torch.maximum(groups.relu().sum((2, 4)), (-groups).relu().sum((2, 4))).amax((1, 2)) / 124
    else:
        step = weight.abs().amax(1) / 127
    step = step[:, None].clamp(min=1e-300)
    return (weight / step).round() * step


def linear(x, layer, precision, build):
    """In float64."""
    x, weight = x.double(), layer.weight.double()
    if precision == "bf16":
        x, weight = x.float().bfloat16().double(), weight.bfloat16().double()
    elif precision == "int8":
        x = torch.cat([round_activations(chunk) for chunk in x.split(CHUNK, -1)], -1)
        weight = torch.cat([round_weights(chunk, build) for chunk in weight.split(CHUNK, 1)], 1)
    return F.linear(x, weight, None if layer.bias is None else layer.bias.double())


def rough_gelu(x):
    clamped, series = x.clamp(-3.75, 3.75), 0
    for coefficient in (-4.668144e-7, 2.6008678e-5, -6.052148e-4, 7.7720527e-3, -6.238334e-2, 0.39630303):
        series = series * clamped**2 + coefficient
    return x * (clamped * series + 0.5)


def block(x, b, precisions, build):
    """`b` and `x` are float64."""

    def attention(y):
        qkv = linear(y, b.qkv, precisions.qkv, build)
        if b.window is None:
            y = reference.global_attention(qkv, b.heads)
        else:
            y = reference.window_attention(qkv, b.qkv.bias, b.table, b.scale, b.heads, b.window)
        return linear(y, b.proj, precisions.proj, build)

    def mlp(y):
        gelu = rough_gelu if precisions.fc2 == "int8" else F.gelu
        return linear(gelu(linear(y, b.fc1, precisions.fc1, build)), b.fc2, precisions.fc2, build)

    for branch, norm in ((attention, b.norm1), (mlp, b.norm2)):
        x = x + (reference.layer_norm(branch(x), norm) if b.post_norm else branch(reference.layer_norm(x, norm)))
    return x
