"""How often brokers exchange heartbeats.

At the usual pace each end beats by its own timer. A leader with too many followers for that slows them
down: it tells each when its next beat will come, and the follower only answers. The leader sends its
beats in bursts, so one wake-up serves many answers.
"""

BEATS_PER_TIMEOUT = 8
LONGEST_BEAT_S = 2.0
MOST_BEATS_PER_S = 512  # From one leader, as far as the timeout allows.
MANY_HANDSHAKES = 128  # With so many under way, a leader blames nobody for being silent.
LONGEST_QUEUE_S = 600  # How long a follower waits for its turn with a leader that has thousands.


def usual_beat_s(timeout_s: float) -> float:
    return min(timeout_s / BEATS_PER_TIMEOUT, LONGEST_BEAT_S)


def is_large(followers: int) -> bool:
    return followers > MOST_BEATS_PER_S * LONGEST_BEAT_S


def slow_beat_s(timeout_s: float, followers: int) -> float:
    """The most time between two beats to one follower, or 0 if the usual pace will do."""
    if not is_large(followers):
        return 0.0
    return min(followers / MOST_BEATS_PER_S + LONGEST_BEAT_S, timeout_s / 2)
