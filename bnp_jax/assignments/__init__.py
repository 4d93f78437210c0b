"""Assignment samplers: the updates of the items' labels, which are the part of a sweep that reads data."""
