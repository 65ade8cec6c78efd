"""Loading a submission file, and the `algoperf` names that it imports."""
