"""The portable back end: a Function's gradient in stock operators."""
