"""The part of a trial that runs in the user's process."""
