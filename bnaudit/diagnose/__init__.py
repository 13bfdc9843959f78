"""From failing cases to their root causes. It sees only what a kernel returns, never its name or source.

`implementation` first rules out `nondeterminism`, and then runs four steps over frozen `Defect` records:

    cluster_failures    which failures are like one that is already explained, and so need no experiment
    prove_cause         the cause of any other, by the first of `experiments` whose prediction comes true
    induce_conditions   the conditions under which a defect shows
    assign_failures     each failure to one defect

`write_up` then finds each defect's smallest example, workaround and script.
"""
