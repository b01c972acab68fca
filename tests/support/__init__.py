"""Oracles and test doubles that the tests share."""
