"""One module per family of nodes: a schema and a short `execute` each."""
