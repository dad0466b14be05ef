"""One training loop for every task, with its optimisers, run folder and report."""
