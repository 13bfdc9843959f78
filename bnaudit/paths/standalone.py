"""bnaudit's own code as source text, for a finding's script that must run without bnaudit."""

import ast
from functools import cache
from pathlib import Path


def inlined(folder: Path, *modules: str) -> str:
    """These modules one after another, less their imports of each other. It does not import them."""
    parts = []
    for module in modules:
        source = (folder / f"{module}.py").read_text(encoding="utf-8")
        lines = source.splitlines(keepends=True)
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("bnaudit"):
                del lines[node.lineno - 1 : node.end_lineno]
        parts.append("".join(lines))
    return "\n\n".join(parts)


@cache
def functions_in(file: Path) -> dict[str, str]:
    """The source of a module's functions by name, less the annotations, which would need its imports."""
    functions = [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.FunctionDef)]
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return {function.name: ast.unparse(function).replace("\n\n", "\n") for function in functions}
