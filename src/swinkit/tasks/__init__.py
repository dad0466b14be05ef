"""What differs between tasks: the result, its drawing, the loss and the metrics."""
