"""Tables, plots, Markdown and HTML from a run folder."""
