"""Scoring new transcripts with a frozen detector."""
