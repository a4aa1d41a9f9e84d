"""Trains a block drafter for a target, from unlabelled videos."""
