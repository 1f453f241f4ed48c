"""One file for each subcommand. `cli` lists them."""
