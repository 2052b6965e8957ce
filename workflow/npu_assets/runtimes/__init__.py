"""The runtimes of a language model share one table, one bundle and one set of checks."""
