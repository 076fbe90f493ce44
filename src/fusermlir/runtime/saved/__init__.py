"""Compiled code as a file. docs/saving.md fixes the format."""
