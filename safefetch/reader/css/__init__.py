"""As much of CSS as it takes to tell whether a person would see a piece of text."""
