"""Telling programs and people about changes in jobs: by webhook, in Slack or Teams, and by email."""
