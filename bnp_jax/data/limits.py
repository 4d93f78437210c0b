"""Size limits of the containers."""

import numpy as np

MAX_ITEMS = 2_000_000_000  # item indices and counts must fit int32 on the device
MAX_GROUPS = 100_000_000
MAX_WORDS = 50_000_000


def validate_size(
    location: str, *, num_items: float | np.number = 0, num_groups: int = 0, num_words: int = 0
) -> None:
    """Raise if a size exceeds its limit. Call this before allocating; `location` prefixes the message."""
    sizes = (
        (num_items, MAX_ITEMS, "items"),
        (num_groups, MAX_GROUPS, "groups"),
        (num_words, MAX_WORDS, "words"),
    )
    for size, limit, unit in sizes:
        if size > limit:
            raise ValueError(f"{location}: {size:,.0f} {unit} exceeds the limit of {limit:,}")
