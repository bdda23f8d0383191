"""The cache actor, which turns watches and pushes into facts."""
