"""Reading image files into tensors, and listing data sets with their labels and splits."""
