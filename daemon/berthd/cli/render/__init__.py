"""How the commands show their answers in a terminal."""
