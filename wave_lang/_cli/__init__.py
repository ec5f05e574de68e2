"""The `wave-lang` command."""
