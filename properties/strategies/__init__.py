"""How cases are drawn. `attncheck.strategies` is the public face of this."""
