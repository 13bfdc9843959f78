from bnaudit.cli import options


def command(op: options.Op = None, as_json: options.Json = False) -> None:
    """List what can run here, and why the rest cannot."""
    from bnaudit import paths
    from bnaudit.cli import terminal
    from bnaudit.executor import open_executor
    from bnaudit.floats.formats import FORMATS
    from bnaudit.norms.ops import parse_op

    registered = {path.name: path for path in paths.matching(["*"], parse_op(op))}
    with open_executor(list(registered)) as executor:
        described = executor.describe(tuple(FORMATS), parse_op(op))
    rows = []
    for path in described:
        dtypes = [dtype for dtype in path.dtypes if dtype not in path.unavailable]
        rows.append(
            {
                "name": path.name,
                "available": bool(dtypes),
                "reason": None if dtypes else "; ".join(dict.fromkeys(path.unavailable.values())),
                "dtypes": dtypes,
                "summary": path.summary,
                "on_request": registered[path.name].on_request,
            }
        )
    if as_json:
        terminal.print_json({"paths": rows})
        return
    table = terminal.table("path", "runs here in", "")
    reasons = list(dict.fromkeys(row["reason"] for row in rows if row["reason"]))
    for path, row in zip(described, rows, strict=True):
        dtypes = [dtype for dtype in path.dtypes if dtype not in path.unavailable]
        state = (
            terminal.text(" ".join(dtypes), "green")
            if dtypes
            else terminal.verdict("unavailable", f" ({reasons.index(row['reason']) + 1})")
        )
        table.add_row(
            terminal.text(path.name + (" +" if row["on_request"] else "")), state, terminal.text(path.summary)
        )
    table.columns[0].no_wrap = table.columns[1].no_wrap = True
    terminal.console().print(table)
    terminal.say("+ runs only when --path names it")
    for number, reason in enumerate(reasons, 1):
        terminal.say(f"({number}) {reason}")
