"""Trains the controller. It needs no ComfyUI, and is not shipped.

A state is `cos(angle)·x0 + sin(angle)·noise`. An Euler step of an eps, v or flow model is the same
step in these coordinates, so the three differ only in their angles.
"""
