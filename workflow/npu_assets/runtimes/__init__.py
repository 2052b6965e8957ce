"""What the runtimes of a language model share: one table, one bundle, one set of checks."""
