"""The `icitris` command. Each module holds one subcommand, and imports its dependencies lazily."""
