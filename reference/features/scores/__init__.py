"""Features that change the scores, or the weights that follow from them."""
