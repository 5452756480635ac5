"""Ways to run a model, and the child process that they can run in."""
