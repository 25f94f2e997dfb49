"""The one way to batch a task's examples, run them and read the result."""
