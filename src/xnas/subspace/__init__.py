"""Second moments and the closed forms on them. Tensors in, tensors out; samples are rows."""
