"""Numerical and device utilities: records, random draws, slice moves, linear algebra and sharding."""
