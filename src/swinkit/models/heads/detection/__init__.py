"""The parts that detection heads share: the detector itself, its neck, boxes, proposals and masks."""
