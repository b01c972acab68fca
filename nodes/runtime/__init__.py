"""Decides how a sampling run is corrected or accelerated, and executes it."""
