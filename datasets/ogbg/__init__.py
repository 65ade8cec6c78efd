"""The molecules of the Open Graph Benchmark's ogbg-molpcba."""
