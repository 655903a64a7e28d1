"""The per-architecture lists of AOTriton, read and written."""
