"""One file for each way of laying out a data set.

`folders` and `table` give images with classes, and `masks` pairs images with masks. The others annotate objects: to
add one of those, write a module that follows AnnotationFormat and list it in ANNOTATION_FORMATS.
"""

from swinkit.data.layouts.objects import holds_objects, read_objects

__all__ = ["holds_objects", "read_objects"]
