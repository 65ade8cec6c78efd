"""The part of a trial that runs in each training process."""
