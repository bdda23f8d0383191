"""The HTTP server itself: listeners, access control and limits."""
