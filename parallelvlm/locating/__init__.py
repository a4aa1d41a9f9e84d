"""Boxes and paths: answers whose length is known beforehand. docs/locating.md describes the three ways to write one."""
