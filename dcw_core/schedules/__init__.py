"""The sources of weights: the default, the paper's strategies, and calibrated tables."""
