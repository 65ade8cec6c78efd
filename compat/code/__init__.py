"""Loading, storing and shipping the user's code."""
