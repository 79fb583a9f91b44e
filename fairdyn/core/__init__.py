"""Errors, hashing, enums, and the records and keys that every other package shares."""
