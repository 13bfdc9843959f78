"""What a run comes to. The exit status, the screens, the pages, the bug reports and the JSON all read it.

`record` holds the facts, and `phrases` puts each into words, once, for every front end.
"""
