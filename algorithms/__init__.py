"""The built-in submissions: a shared step per framework, and a folder per update rule."""
