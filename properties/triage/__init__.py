"""What follows a failure: shrinking it, and sorting it into a cause."""
