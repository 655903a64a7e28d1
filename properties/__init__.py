"""How a kernel is tested: strategies, inputs, the verdict and shrinking."""
