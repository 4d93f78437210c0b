"""Layers: the distribution of a group's weights given the shared weights."""
