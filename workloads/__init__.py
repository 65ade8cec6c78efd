"""The workloads: a folder each, with facts, metrics and a model per framework."""
