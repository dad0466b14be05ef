"""Where a layout differs from ours by more than names. `unpack` and `pack` are each other's inverse."""

import torch
from torch import Tensor

from swinkit.weights.checkpoint import State
from swinkit.weights.layouts import Layout


def unpack(state: State, layout: Layout) -> State:
    """Our tensors, divided as `layout` divides them. It is also run on skeletons, so it moves no values."""
    state = dict(state)
    for attn in _attentions(state):
        v2 = f"{attn}.q_bias" in state
        if layout.name == "transformers":
            for kind in ("weight", "bias"):
                if f"{attn}.qkv.{kind}" in state:
                    thirds = state.pop(f"{attn}.qkv.{kind}").chunk(3)
                    state |= {f"{attn}.{part}.{kind}": third for part, third in zip("qkv", thirds, strict=True)}
            if v2:
                state |= {f"{attn}.{part}.bias": state.pop(f"{attn}.{part}_bias") for part in "qv"}
        elif layout.name == "torchvision" and v2:
            q, v = state.pop(f"{attn}.q_bias"), state.pop(f"{attn}.v_bias")
            bias = state[f"{attn}.qkv.bias"] = torch.zeros(3 * len(q), dtype=q.dtype, device=q.device)
            if not q.is_meta:
                bias[: len(q)], bias[-len(v) :] = q, v
    return state


def pack(state: State, layout: Layout) -> State:
    """A complete set of `layout`'s tensors, under our names, as ours."""
    state = dict(state)
    for attn in _attentions(state):
        v2 = f"{attn}.logit_scale" in state
        if layout.name == "transformers":
            if v2 and f"{attn}.q.bias" in state:
                state |= {f"{attn}.{part}_bias": state.pop(f"{attn}.{part}.bias") for part in "qv"}
            for kind in ("weight", "bias"):
                if f"{attn}.q.{kind}" in state:
                    state[f"{attn}.qkv.{kind}"] = torch.cat([state.pop(f"{attn}.{part}.{kind}") for part in "qkv"])
        elif layout.name == "torchvision" and v2 and f"{attn}.qkv.bias" in state:  # it stores a key bias, and zeroes it
            state[f"{attn}.q_bias"], _, state[f"{attn}.v_bias"] = state.pop(f"{attn}.qkv.bias").chunk(3)
    if layout.name == "OpenMMLab":  # which is only ever read
        state |= {key: _from_unfold_order(tensor) for key, tensor in state.items() if ".downsample." in key}
    return state


def _attentions(state: State) -> list[str]:
    return [key.removesuffix(".proj.weight") for key in state if key.endswith(".attn.proj.weight")]


def _from_unfold_order(tensor: Tensor) -> Tensor:
    """The last axis, from (channel, row, column) of a 2 x 2 group to (column, row, channel)."""
    return tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
