"""SGD with Nesterov momentum. Its optimizer also serves heavy ball."""
