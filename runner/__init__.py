"""The benchmark's rules, free of Ray and of any framework."""
