"""Where a classifier looked: Grad-CAM, attention rollout and window attention, laid over the photo."""
