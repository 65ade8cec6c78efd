"""Choosing between Ray and this process, for each command that trains."""
