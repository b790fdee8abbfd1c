"""qk_softmax, which writes the probabilities out."""
