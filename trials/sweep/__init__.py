"""Planning a sweep, and deciding what to run next; free of Ray."""
