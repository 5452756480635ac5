"""IR on its way out: names, order, edge adapters, messages and files."""
