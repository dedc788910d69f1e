"""How far counts lie from their expectation."""
