import torch
import torch.nn.functional as F
from tiny_detectors import random_boxes, scene

from swinkit.models.heads.detection.masks import crop_masks, paste_masks


def test_a_target_is_the_covered_share_of_each_cell():
    masks = torch.zeros(3, 60, 70, dtype=torch.uint8)
    masks[2, :30, 10:15] = 255
    expected = torch.zeros(2, 28, 28)
    expected[0, :14, :2], expected[0, :14, 2] = 1, 0.5  # cells are two pixels a side
    torch.testing.assert_close(crop_masks(masks, torch.tensor([2, 0]), torch.tensor([[10.0, 2, 66, 58]] * 2)), expected)


def test_pasting_agrees_with_grid_sample_also_past_the_edges():
    masks, boxes = torch.rand(40, 28, 28), random_boxes(40, 90, 70) - 20
    y, x = torch.meshgrid(torch.arange(50) + 0.5, torch.arange(60) + 0.5, indexing="ij")
    start, end = boxes[:, None, None, :2], boxes[:, None, None, 2:]
    grid = (torch.stack((x, y), -1) - start) / (end - start) * 2 - 1
    expected = F.grid_sample(masks[:, None], grid, align_corners=False)[:, 0]
    clear = (expected - 0.5).abs() > 1e-4
    with torch.autocast("cpu"):
        assert torch.equal(paste_masks(masks, boxes, (50, 60))[clear], expected[clear] >= 0.5)


def test_a_cropped_mask_pastes_back_where_it_was():
    _, target = scene([[10.4, 5.7, 31.2, 50.1]], [0])
    small = crop_masks(target["masks"], torch.tensor([0]), target["boxes"])
    assert (paste_masks(small, target["boxes"], (64, 80)) != target["masks"]).sum() <= 2


def test_pasting_no_boxes_or_zero_area_boxes_gives_empty_masks():
    assert paste_masks(torch.ones(0, 28, 28), torch.ones(0, 4), (5, 6)).shape == (0, 5, 6)
    assert not paste_masks(torch.ones(2, 28, 28), torch.tensor([[0.0] * 4, [1.5] * 4]), (5, 6)).any()
