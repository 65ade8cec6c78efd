"""A small character transformer, on which a trial takes seconds."""
