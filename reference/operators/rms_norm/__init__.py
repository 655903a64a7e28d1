"""RMS normalisation over the last axis: x * (offset + weight) / sqrt(mean(x^2) + eps)."""
