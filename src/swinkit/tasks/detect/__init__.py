"""Object detection: a box, a class and perhaps a mask for each object."""
