"""The gated delta rule, with a gate for each head (GDN) or for each channel (KDA)."""
