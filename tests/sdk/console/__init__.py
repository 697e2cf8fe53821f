"""The web console in headless Chromium, against a real daemon and real guests."""
