"""Samplers of the topic labels of a corpus, whose draws store no topic parameters."""
