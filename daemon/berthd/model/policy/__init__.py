"""The policy file, one module for each section."""
