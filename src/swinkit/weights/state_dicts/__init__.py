"""Reading and writing bare state dicts: how a library names our tensors, and what their shapes say of the model.

This is what the libraries share. What is particular to one library is in `formats/`.
"""
