"""Measurements for the inspection nodes."""
