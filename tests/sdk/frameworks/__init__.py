"""Agent frameworks and E2B's command line, unmodified, each through its own E2B back end."""
