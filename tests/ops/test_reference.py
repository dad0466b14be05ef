"""The reference against attention over the whole padded map, with a mask built pair by pair."""

import itertools
import math

import torch
from attention_cases import attention_cases
from hypothesis import given, settings

from swinkit.ops import Window, reference
from swinkit.ops.gpu import sdpa


def brute_force(qkv, pad, table, scale, heads, window):
    batch, height, width, channels = qkv.shape
    tall, wide = window.height, window.width
    rows, columns = math.ceil(height / tall) * tall, math.ceil(width / wide) * wide
    down = window.down if window.keep_shift or rows > tall else 0
    right = window.right if window.keep_shift or columns > wide else 0
    padded = torch.zeros(batch, rows, columns, channels, dtype=qkv.dtype) + (0 if pad is None else pad)
    padded[:, :height, :width] = qkv

    def roll(place, shift, length, padded_length):
        if not window.shift_first:
            return (place - shift) % padded_length
        return (place - shift) % length if place < length else place

    places = list(itertools.product(range(rows), range(columns)))
    rolled = [(roll(y, down, height, rows), roll(x, right, width, columns)) for y, x in places]
    allowed = torch.full((len(places), len(places)), -math.inf, dtype=qkv.dtype)
    offset = torch.zeros_like(allowed, dtype=torch.long)
    for (i, (qy, qx)), (j, (ky, kx)) in itertools.product(enumerate(rolled), repeat=2):
        if (qy // tall, qx // wide) == (ky // tall, kx // wide):
            if window.shift_first:  # timm keeps the mask of the authors' order, though its seam lies elsewhere
                is_open = (qy < rows - down, qx < columns - right) == (ky < rows - down, kx < columns - right)
            else:
                is_open = (places[i][0] - places[j][0], places[i][1] - places[j][1]) == (qy - ky, qx - kx)
            allowed[i, j] = 0 if is_open else window.mask
            offset[i, j] = (qy - ky + tall - 1) * (2 * wide - 1) + qx - kx + wide - 1

    q, k, v = padded.view(batch, len(places), 3, heads, -1).unbind(2)
    if scale is None:
        logits = torch.einsum("bihd,bjhd->bijh", q, k) / math.sqrt(q.shape[-1])
    else:
        logits = torch.cosine_similarity(q[:, :, None], k[:, None], dim=-1) * scale
    logits = logits + allowed[..., None] + (0 if table is None else table[offset])
    out = torch.einsum("bijh,bjhd->bihd", logits.softmax(2), v)
    return out.reshape(batch, rows, columns, -1)[:, :height, :width]


@settings(max_examples=80)
@given(attention_cases(largest_window=5, largest_side=11, largest_head=6))
def test_reference_equals_brute_force(case):
    case = case.to(torch.float64)
    torch.testing.assert_close(reference.window_attention(*case), brute_force(*case))


def test_mask_is_added_not_absolute():
    """V2's logits reach 100 either way, so a masked pair can still win."""
    qkv = torch.zeros(1, 1, 2, 3, dtype=torch.float64)
    qkv[0, 0, 0], qkv[0, 0, 1] = torch.tensor([1, -1, 0]), torch.tensor([1, 1, 7])
    pad = torch.tensor([1.0, -1, 0])
    out = reference.window_attention(qkv, pad, None, torch.tensor([100.0]), 1, Window.square(2, 1, keep_shift=True))
    assert out[0, 0, 0].item() == 7


@settings(max_examples=40)
@given(attention_cases(largest_window=5, largest_side=11, largest_head=6))
def test_the_gpu_path_on_torch_attention_equals_brute_force(case):
    case = case.to(torch.float64)
    torch.testing.assert_close(sdpa.window_attention(*case), brute_force(*case))
