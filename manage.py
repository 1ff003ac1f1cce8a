#!/usr/bin/env python
"""Django's own commands, such as `changepassword`. Use `tuneyard up` or `tuneyard server` to serve."""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tuneyard.platform.settings")
    execute_from_command_line(sys.argv)
