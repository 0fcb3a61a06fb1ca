"""Forward models: ODEs, outside programs, and features of their responses."""
