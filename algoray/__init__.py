"""Run AlgoPerf submissions, unchanged, on anything from a laptop to a Ray cluster."""
