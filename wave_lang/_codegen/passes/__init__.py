"""Passes and analyses that serve every target."""
