"""The schema of a job, and loading one from a file and flags."""
