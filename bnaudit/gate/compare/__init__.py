"""Old errors against new ones: the outcome, and how it is shown in a terminal, Markdown and HTML."""
