"""What reading a trial's files raises."""


class UnreadableError(Exception):
    """A trial's file cannot be trusted; the message says where and why."""
