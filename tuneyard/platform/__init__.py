"""The Django project, and who may use it: users, teams, API keys and secrets."""
