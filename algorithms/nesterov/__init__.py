"""SGD with Nesterov momentum. Its rule also serves heavy ball."""
