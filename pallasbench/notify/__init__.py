"""Posting to GitHub and Slack."""
