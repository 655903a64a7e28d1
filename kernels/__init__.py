"""What is tested: the kernel contract, our kernels, adapters and planted faults."""
