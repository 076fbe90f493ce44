"""Edits that several passes make. No pass lives here."""
