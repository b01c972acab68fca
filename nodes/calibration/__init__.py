"""Calibration on the user's own configuration."""
