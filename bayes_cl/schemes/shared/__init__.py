"""Steps that several schemes take: descent to a mode, Gaussian algebra and tempering."""
