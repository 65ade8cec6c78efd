"""The benchmark's development workload: a small MLP on MNIST."""
