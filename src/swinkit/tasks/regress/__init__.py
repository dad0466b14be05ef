"""Regression: one number for an image, or several."""
