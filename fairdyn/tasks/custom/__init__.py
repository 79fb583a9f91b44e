"""Users' own tasks: tables, text files, templates and Python classes."""

from fairdyn.tasks.custom.python_task import Task

__all__ = ["Task"]
