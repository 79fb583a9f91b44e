"""The measures and metrics that several tasks share, whatever the source of their items."""
