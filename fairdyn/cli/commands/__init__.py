"""One module for each subcommand. `cli.main` registers the `command` of each."""
