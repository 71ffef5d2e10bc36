"""The `exlkit` command, with one module for each subcommand."""
