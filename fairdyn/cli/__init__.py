"""Commands and terminal output. Commands import their dependencies when they run, so that --help is fast."""
