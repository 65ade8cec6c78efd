"""All of Ray: connecting, Train workers, Data feeds and preparation, Tune."""
