"""What batch capacity is worked out from: usage reports, recordings and Koordinator's settings."""
