"""The implementations of the `boscage` subcommands."""
