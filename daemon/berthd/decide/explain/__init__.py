"""Answers to "why", as values that the API, the page and the commands all show. They are pure, like decisions."""
