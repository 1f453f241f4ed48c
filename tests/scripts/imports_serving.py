"""Runs `serving` as an imported module."""

from serving import main

main()
