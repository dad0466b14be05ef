"""Image files to tensors, and the lists of labelled images that data sets are."""
