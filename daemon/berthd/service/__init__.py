"""The daemon as a process: start-up, signals, reloads and systemd."""
