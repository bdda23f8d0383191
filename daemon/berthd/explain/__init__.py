"""Plans and answers to "why", as values that the API, the page and the commands all render."""
