"""What attention means: the case, masks, number formats, float64 values, the error budget."""
