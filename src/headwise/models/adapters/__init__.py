"""The only code that knows a library or a family. Each adapter describes its modules in the terms of `structure`."""
