"""One stored record, rendered for the terminal, the browser, Markdown and JUnit."""
