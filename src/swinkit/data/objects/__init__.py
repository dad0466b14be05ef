"""Annotated objects, as boxes and masks: storing, loading and augmenting them. `layouts/` reads their files."""
