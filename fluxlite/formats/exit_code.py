"""How a process ended, as a shell would show it: its exit code, or 128 plus the signal that killed it."""


def of_status(status: int) -> int:
    """From a wait status. Of a job's tasks, the one with the highest is the worst."""
    return 128 + (status & 0x7F) if status & 0x7F else status >> 8


def of_returncode(returncode: int) -> int:
    """From Python's form, in which a signal is negative."""
    return 128 - returncode if returncode < 0 else returncode
