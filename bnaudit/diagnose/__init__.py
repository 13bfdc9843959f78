"""From failing cases to their root causes. It sees only what a kernel returns, never its name or source.

`implementation` runs four steps over frozen `Defect` records:

    cluster   which failures are like one that is already explained, and so need no experiment
    prove     the cause of any other failure, by the first of `experiments` whose prediction comes true
    induce    the conditions under which a defect shows
    assign    each failure to one defect

`write_up` then finds each defect's smallest example, workaround and script.
"""
