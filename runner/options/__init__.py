"""What users give: options, hyperparameters and search spaces."""
