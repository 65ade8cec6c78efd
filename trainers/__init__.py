"""Each framework's mesh, placement, sharding, compilation and saved state."""
