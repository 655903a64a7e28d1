"""The error budget: the sigma that a kernel's declared roundings give each element."""
