"""Files to validated tables, and tables to files."""
