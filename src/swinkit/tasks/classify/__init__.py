"""Classification, with one label an image or several."""
