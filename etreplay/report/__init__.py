"""Terminal, HTML, Markdown, notebook and graph views."""
