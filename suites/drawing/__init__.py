"""Drawing the cases that a suite gives a kernel."""
