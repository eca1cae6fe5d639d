"""Waiting jobs in the order in which they would start."""

ID_BITS = 64
ID_MASK = (1 << ID_BITS) - 1


def start_order(id: int, priority: int) -> int:
    """The lowest goes first. It is one number, as there may be a million."""
    return (-priority << ID_BITS) + id
