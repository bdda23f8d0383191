"""The filters that make up the one fit check."""
