"""The intermediate representation of a region, and its builder. It knows no processor."""
