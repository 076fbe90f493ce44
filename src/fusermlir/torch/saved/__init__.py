"""A model as a file. docs/saving.md fixes the format."""
