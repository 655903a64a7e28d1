"""The release gate, which compares a candidate with its baseline."""
