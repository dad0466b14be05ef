"""Images with a mask each: what a mask's values mean, and augmentation that moves both."""
