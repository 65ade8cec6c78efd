"""Predicting properties of molecules with a graph network."""
