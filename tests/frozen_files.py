"""The frozen folders of format 1 were written shortly before the first release, which added some config fields."""

import json

_ADDED = {
    "swin": {"init": "fixed", "patch_pool": False},
    "vit": {"init": "fixed"},
    "detector": {"vote_iou": None, "mask_cells": 14, "refined_masks": False, "mask_weight": 1.0},
}


def add_release_fields(folder):
    """Make each config.json in a copy of such a folder what the first release writes for the same model."""
    for path in folder.rglob("config.json"):
        record = json.loads(path.read_bytes())
        for config in filter(None, (record["architecture"], record["architecture"].get("backbone"))):
            config |= _ADDED.get(config["type"], {}) | config
        path.write_text(json.dumps(record))
    return folder
