"""Fitting weights to one model: the fit, the reference solver and the paper's search."""
