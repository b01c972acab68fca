"""The default's weights: a small network that reads statistics of the run itself."""
