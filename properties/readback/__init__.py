"""Reading a kernel's mask and its dropout back from its own results."""
