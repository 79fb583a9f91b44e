"""Decision rules that are fitted on a classifier's stored scores."""
