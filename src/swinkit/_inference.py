"""Running a model over many images: what `predict`, `embed` and `evaluate` share."""
