"""Rebuilds the files of the `local` scorer: see README.md beside this file."""
