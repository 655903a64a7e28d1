"""Sound kernels with serving features. Each is the twin of some planted faults."""
