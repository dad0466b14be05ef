"""Tables that name images: their rows, and which columns hold the images and the labels."""
